//! The methods of Python's strings and lists, and Jinja2's filters, that minijinja lacks or has in another form.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Kwargs, Rest, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};

use super::invalid_operation;

/// Padding past this is an error, so that one call cannot exhaust memory.
const WIDEST: usize = 1 << 20;

/// Finds each parameter by its position or its name, as Python does. One that is `None` counts as not given.
pub fn bind<const N: usize>(
    (positional, named): (&[Value], Kwargs),
    names: [&str; N],
) -> Result<[Option<Value>; N], Error> {
    if positional.len() > N {
        return Err(minijinja::ErrorKind::TooManyArguments.into());
    }
    let bound = std::array::from_fn(|index| {
        let value = positional.get(index).cloned().or_else(|| named.get::<Value>(names[index]).ok());
        value.filter(|value| !value.is_none() && !value.is_undefined())
    });
    named.assert_all_used().map(|()| bound)
}

/// Whether a parameter was given, and is true.
pub fn is_set(flag: Option<Value>) -> bool {
    flag.is_some_and(|flag| flag.is_true())
}

pub fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let ours = match (value.as_str(), value.kind(), method) {
        (Some(text), ..) => string_method(text, method, arguments)?,
        (_, ValueKind::Seq, "index") => {
            let (wanted,): (Value,) = from_args(arguments)?;
            let index = value.try_iter()?.position(|item| item == wanted);
            Some(index.ok_or_else(|| invalid_operation(format!("{wanted} is not in the list")))?.into())
        }
        // A template cannot change a list or a dictionary, so it is its own copy.
        (_, ValueKind::Seq | ValueKind::Map, "copy") => Some(value.clone()),
        _ => None,
    };
    ours.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments), Ok)
}

fn string_method(text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let only_text = || from_args::<(&str,)>(arguments).map(|(text,)| text);
    Ok(Some(match method {
        "split" | "rsplit" => {
            let [separator, most] = bind(from_args(arguments)?, ["sep", "maxsplit"])?;
            let pieces = most.and_then(|most| most.as_usize()).map_or(usize::MAX, |most| most.saturating_add(1));
            split(text, separator.as_ref().and_then(Value::as_str), pieces, method == "rsplit")?.into_iter().collect()
        }
        "partition" | "rpartition" => {
            let separator = only_text()?;
            let halves = if method == "partition" { text.split_once(separator) } else { text.rsplit_once(separator) };
            let whole = if method == "partition" { [text, "", ""] } else { ["", "", text] };
            Tuple::from(halves.map_or(whole, |(before, after)| [before, separator, after]).map(Value::from)).into()
        }
        "find" | "rfind" | "index" | "rindex" => {
            let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
            let (start, end) = (byte_index(text, start.unwrap_or(0)), byte_index(text, end.unwrap_or(i64::MAX)));
            let search = |part: &str| if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) };
            match text.get(start..end).and_then(search) {
                Some(at) => text[..start + at].chars().count().into(),
                None if method.ends_with("find") => (-1).into(),
                None => return Err(invalid_operation(format!("{wanted:?} is not in the text"))),
            }
        }
        "removeprefix" => text.strip_prefix(only_text()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(only_text()?).unwrap_or(text).into(),
        "ljust" | "rjust" | "center" | "zfill" => {
            let (width, fill): (i64, Option<char>) = from_args(arguments)?;
            pad(text, method, width.max(0) as usize, fill.unwrap_or(' '))?.into()
        }
        "splitlines" => {
            let [keeps_ends] = bind(from_args(arguments)?, ["keepends"])?;
            lines(text, is_set(keeps_ends)).into_iter().collect()
        }
        "title" => title(text).into(),
        _ => return Ok(None),
    }))
}

/// At most `pieces` parts. Without a separator, any run of white space is one.
fn split<'a>(text: &'a str, separator: Option<&str>, pieces: usize, from_end: bool) -> Result<Vec<&'a str>, Error> {
    let mut parts = Vec::new();
    match separator {
        Some("") => return Err(invalid_operation("the separator is empty")),
        Some(separator) if from_end => parts.extend(text.rsplitn(pieces, separator)),
        Some(separator) => parts.extend(text.splitn(pieces, separator)),
        None => {
            let trim = if from_end { str::trim_end } else { str::trim_start };
            let mut rest = trim(text);
            while !rest.is_empty() {
                let word_and_rest = match from_end {
                    true => rest.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest)),
                    false => rest.split_once(char::is_whitespace),
                };
                let (word, after) = word_and_rest.filter(|_| parts.len() + 1 < pieces).unwrap_or((rest, ""));
                parts.push(word);
                rest = trim(after);
            }
        }
    }
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// Python counts characters, and from the end if the index is negative.
fn byte_index(text: &str, index: i64) -> usize {
    let mut starts = text.char_indices().map(|(at, _)| at);
    match usize::try_from(index) {
        Ok(index) => starts.nth(index).unwrap_or(text.len()),
        Err(_) => starts.nth_back(index.unsigned_abs() as usize - 1).unwrap_or(0),
    }
}

fn pad(text: &str, method: &str, width: usize, fill: char) -> Result<String, Error> {
    if width > WIDEST {
        return Err(invalid_operation(format!("{method} takes a width of at most {WIDEST}")));
    }
    let room = width.saturating_sub(text.chars().count());
    let before = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok(format!("{sign}{}{digits}", "0".repeat(room)));
        }
        "ljust" => 0,
        "rjust" => room,
        // If the padding is odd, Python puts the extra character before the text only if the width is odd too.
        _ => room / 2 + (room & width & 1),
    };
    let fill = fill.to_string();
    Ok(format!("{}{text}{}", fill.repeat(before), fill.repeat(room - before)))
}

fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    const ENDS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let mut lines = Vec::new();
    while !text.is_empty() {
        let end = text.find(ENDS).unwrap_or(text.len());
        let next = text.ceil_char_boundary(end + if text[end..].starts_with("\r\n") { 2 } else { 1 });
        lines.push(&text[..if keeps_ends { next } else { end }]);
        text = &text[next..];
    }
    lines
}

/// A word starts after anything that is not a letter, such as the `_` of `tool_response`.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for letter in text.chars() {
        match is_in_word {
            true => titled.extend(letter.to_lowercase()),
            false => titled.extend(letter.to_uppercase()),
        }
        is_in_word = letter.is_lowercase() || letter.is_uppercase();
    }
    titled
}

pub fn center_filter(text: &str, width: Option<usize>) -> Result<String, Error> {
    pad(text, "center", width.unwrap_or(80), ' ')
}

/// Like Jinja2's filter, it also turns every kind of line end into LF.
pub fn indent_filter(text: &str, positional: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let [width, first, blank] = bind((&positional, named), ["width", "first", "blank"])?;
    let [indents_first, indents_blank] = [first, blank].map(is_set);
    let width = width.unwrap_or(4.into());
    let margin =
        width.as_str().map_or_else(|| pad("", "ljust", width.as_usize().unwrap_or(0), ' '), |text| Ok(text.into()))?;
    let text = format!("{text}\n");
    let indented = lines(&text, false).into_iter().enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { indents_first } else { indents_blank || !line.is_empty() };
        if is_indented { format!("{margin}{line}") } else { line.to_owned() }
    });
    Ok(indented.collect::<Vec<_>>().join("\n"))
}

/// A text that is at most `leeway` characters too long stays whole.
pub fn truncate_filter(text: &str, positional: Rest<Value>, named: Kwargs) -> Result<String, Error> {
    let [length, splits_words, end, leeway] = bind((&positional, named), ["length", "killwords", "end", "leeway"])?;
    let (length, leeway) = (length.map_or(Ok(255), usize::try_from)?, leeway.map_or(Ok(5), usize::try_from)?);
    let end = end.map_or("...".into(), |end| end.to_string());
    let room = length
        .checked_sub(end.chars().count())
        .ok_or_else(|| invalid_operation("the length is less than the end's"))?;
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.into());
    }
    let start: String = text.chars().take(room).collect();
    let whole_words = start.rsplit_once(' ').filter(|_| !is_set(splits_words));
    Ok(whole_words.map_or(&*start, |(words, _)| words).to_owned() + &end)
}

pub fn wordcount_filter(text: &str) -> usize {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty()).count()
}

/// Python's `%`: a string is formatted, and a number is divided.
pub fn percent(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    let Some(template) = left.as_str() else {
        return state.env().compile_expression("left % right")?.eval(minijinja::context!(left, right));
    };
    let values = match right.downcast_object_ref::<Tuple>() {
        Some(_) => right.try_iter()?.collect(),
        None => vec![right],
    };
    format(FormatStyle::Printf, template, &values).map(Value::from)
}
