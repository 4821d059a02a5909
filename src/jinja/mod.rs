//! Jinja as Python renders it, for a model's chat template and for a user's template over rows.

mod python;
mod repr;
mod rewrite;
mod to_json;

use std::fmt::Write;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Template, Value};
pub use repr::print_as_python;

use crate::encoding::MIB;

pub const SOURCE_LIMIT_MIB: usize = 1;
pub const OUTPUT_LIMIT_MIB: usize = 8;
/// Instructions that one rendering may take. Real templates need a few hundred for a message.
const FUEL: u64 = 20_000_000;

/// One compiled template.
pub struct Jinja {
    pub environment: Environment<'static>,
    /// What its errors call it.
    name: &'static str,
}

impl Jinja {
    pub fn compile(name: &'static str, source: &str, syntax: SyntaxConfig) -> Result<Self, Error> {
        // Jinja reads every line end as LF.
        let source = rewrite::rewrite(&source.replace("\r\n", "\n").replace('\r', "\n"), &syntax)?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(python::call_method);
        environment.add_function("raise_exception", |why: String| Err::<Value, _>(invalid_operation(why)));
        environment.add_function("strftime_now", |format: &str| {
            let mut now = String::new();
            write!(now, "{}", chrono::Local::now().format(format)).map(|()| now).map_err(invalid_operation)
        });
        environment.add_filter("tojson", to_json::to_json);
        environment.add_filter(rewrite::PERCENT_FILTER, python::percent);
        environment.add_filter("center", python::center_filter);
        environment.add_filter("indent", python::indent_filter);
        environment.add_filter("truncate", python::truncate_filter);
        environment.add_filter("wordcount", python::wordcount_filter);
        environment.add_function("joiner", minijinja_contrib::globals::joiner);
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_template_owned(name, source)?;
        Ok(Self { environment, name })
    }

    pub fn template(&self) -> Template<'_, '_> {
        self.environment.get_template(self.name).expect("it was added under this name")
    }

    /// Output past [`OUTPUT_LIMIT_MIB`] is a `WriteFailure`, and a loop that does not end is `OutOfFuel`.
    pub fn render(&self, context: impl Into<Value>) -> Result<String, Error> {
        let mut text = Bounded(Vec::new());
        self.template().render_captured_to(context, &mut text)?;
        Ok(String::from_utf8_lossy(&text.0).into_owned())
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(OUTPUT_LIMIT_MIB * MIB - self.0.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn invalid_operation(why: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.to_string())
}
