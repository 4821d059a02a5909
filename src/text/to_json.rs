//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML.

use std::io;

use minijinja::value::Kwargs;
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::template::refusal;

pub fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let (mut value, mut json) = (serde_json::to_value(value).map_err(refusal)?, Vec::new());
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("tojson's ensure_ascii is not supported"));
    }
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let written = match options.get::<Option<u8>>("indent")?.map(|indent| vec![b' '; indent.into()]) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => {
            let given = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(vec![", ".into(), ": ".into()]);
            let [comma, colon] = given.try_into().map_err(|_| refusal("tojson takes two separators"))?;
            value.serialize(&mut Serializer::with_formatter(&mut json, OneLine { comma, colon }))
        }
    };
    options.assert_all_used()?;
    written.map(|()| String::from_utf8_lossy(&json).into_owned()).map_err(refusal)
}

struct OneLine {
    comma: String,
    colon: String,
}

impl Formatter for OneLine {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, json: &mut W, is_first: bool) -> io::Result<()> {
        json.write_all(if is_first { b"" } else { self.comma.as_bytes() })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, json: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(json, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, json: &mut W) -> io::Result<()> {
        json.write_all(self.colon.as_bytes())
    }
}
