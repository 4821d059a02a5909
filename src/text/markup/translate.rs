//! Translates a tool call into JSON, one byte at a time, whatever its format.
//!
//! ```text
//! the model writes   get_weather(city='Oslo', metric=True)]<|tool_call_end|>
//! the translation    "get_weather"{"city":"Oslo","metric":true}
//! ```
//!
//! The translation is both what a tool's schema is checked against and the call that is reported, so the two cannot
//! disagree. A byte may have several readings: a quote may end a string or be part of it. Each reading gives its JSON at
//! its first byte (`T` gives all of `true`), so the schema can refuse it before the model is committed to it.

use super::formats::{CallFormat, NAME, Notation, Opening, Quote, WORDS};

/// One reading's position in a call.
#[derive(Clone, Copy, PartialEq)]
pub struct Cursor {
    /// The bytes that must come before `place` is reached. Their JSON has been given.
    pending: &'static [u8],
    place: Place,
    /// One bit for each list (0) or object (1) that is open inside an argument, the innermost lowest, below a leading 1.
    nesting: u64,
    /// How many names of tools and of arguments it has passed.
    pub names: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    String(InString),
    After(Role),
    Key { is_first: bool },
    Value { is_first_item: bool },
    Number,
    End,
}

#[derive(Clone, Copy, PartialEq)]
struct InString {
    quote: &'static Quote,
    role: Role,
    /// As much of one of the quote's `never` texts as the string ends with.
    partial: &'static [u8],
    /// Whether the string holds an odd number of its own quotes, unescaped.
    has_open_quote: bool,
}

impl InString {
    const fn start(quote: &'static Quote, role: Role) -> Place {
        Place::String(Self { quote, role, partial: b"", has_open_quote: false })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Name,
    Key,
    Value,
}

const NOT_NESTED: u64 = 1;
const IN_NAME: Place = InString::start(&NAME, Role::Name);

/// A callback that gets each reading, and the translation with that reading's JSON at its end.
type OnReading<'a> = &'a mut dyn FnMut(Cursor, &mut Vec<u8>);

impl Cursor {
    pub const BEFORE_OPENING: Self = Self { pending: b"", place: IN_NAME, nesting: NOT_NESTED, names: 0 };
    /// What the translation holds before any byte is read.
    pub const FIRST_JSON: &[u8] = b"\"";

    /// The readings that follow an opening's marker.
    pub fn after(opening: &Opening) -> impl Iterator<Item = Self> {
        opening.before_name.iter().map(|text| Self { pending: text.as_bytes(), ..Self::BEFORE_OPENING })
    }

    /// Finds every reading of the next byte. `json` is as it was when this returns.
    pub fn read(self, format: &CallFormat, byte: u8, json: &mut Vec<u8>, on_reading: OnReading) {
        Step { format, byte, json, on_reading }.read(self);
    }

    pub fn is_at_end(self) -> bool {
        self.pending.is_empty() && self.place == Place::End
    }

    /// The kind of string that the next byte would be in, if any.
    pub fn quote(self) -> Option<&'static Quote> {
        match self.place {
            Place::String(string) if self.pending.is_empty() => Some(string.quote),
            _ => None,
        }
    }

    /// A cursor that forgets how its string ends so far, and the texts that may not come next because of that ending.
    pub fn without_partial(self) -> (Self, Vec<&'static [u8]>) {
        match self.place {
            Place::String(string) if !string.partial.is_empty() => {
                let rests = string.quote.never.iter().filter_map(|never| never.as_bytes().strip_prefix(string.partial));
                (self.at(Place::String(InString { partial: b"", ..string })), rests.collect())
            }
            _ => (self, Vec::new()),
        }
    }

    fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }

    fn past_name(self, place: Place) -> Self {
        Self { place, names: self.names + u32::from(self.nesting == NOT_NESTED), ..self }
    }

    fn is_in_list(self) -> bool {
        self.nesting & 1 == 0
    }

    fn notation(self, format: &CallFormat) -> &Notation {
        if self.nesting == NOT_NESTED { &format.arguments } else { &format.nested }
    }

    /// The strings that may begin here.
    fn strings(self, format: &CallFormat) -> impl Iterator<Item = (&'static Quote, Self)> + use<> {
        let (quotes, role) = match self.place {
            Place::Key { .. } => (self.notation(format).keys, Role::Key),
            Place::Value { .. } => (self.notation(format).strings, Role::Value),
            _ => (&[][..], Role::Value),
        };
        quotes.iter().map(move |quote| (quote, self.at(InString::start(quote, role))))
    }
}

/// The reading of one byte.
struct Step<'a> {
    format: &'a CallFormat,
    byte: u8,
    json: &'a mut Vec<u8>,
    on_reading: OnReading<'a>,
}

impl Step<'_> {
    fn read(&mut self, cursor: Cursor) {
        if let [first, pending @ ..] = cursor.pending {
            if *first == self.byte {
                self.arrive(&[], Cursor { pending, ..cursor });
            }
            return;
        }
        let (format, notation) = (self.format, cursor.notation(self.format));
        for (quote, inside) in cursor.strings(format).filter(|(quote, _)| !quote.open.is_empty()) {
            self.expect(&[quote.open], "\"", inside);
        }
        let value = Place::Value { is_first_item: false };
        match cursor.place {
            Place::String(string) => self.read_string(cursor, string),
            Place::After(Role::Name) => {
                self.expect(format.after_name, "{", cursor.past_name(Place::Key { is_first: true }))
            }
            Place::Key { is_first: true } => self.close(cursor, format.close_without_arguments),
            Place::Key { is_first: false } => {}
            Place::After(Role::Key) => self.expect(notation.assign, ":", cursor.past_name(value)),
            Place::Value { is_first_item } => {
                self.start_value(cursor);
                if is_first_item {
                    self.close(cursor, format.close);
                }
            }
            Place::Number if self.byte.is_ascii_digit() || b".eE+-".contains(&self.byte) => {
                self.arrive(&[self.byte], cursor)
            }
            Place::Number | Place::After(Role::Value) => {
                let next = if cursor.is_in_list() { value } else { Place::Key { is_first: false } };
                self.expect(notation.separator, ",", cursor.at(next));
                self.close(cursor, format.close);
            }
            // The token that ends a call may go on with white space.
            Place::End if self.byte.is_ascii_whitespace() => self.arrive(&[], cursor),
            Place::End => {}
        }
    }

    /// Reads the byte as the start of any value but a string.
    fn start_value(&mut self, cursor: Cursor) {
        if self.byte.is_ascii_digit() || self.byte == b'-' {
            self.arrive(&[self.byte], cursor.at(Place::Number));
        }
        for (word, json) in WORDS {
            self.expect(&[word], json, cursor.at(Place::After(Role::Value)));
        }
        if let Some(nesting) = cursor.nesting.checked_mul(2) {
            self.expect(&["["], "[", Cursor { nesting, ..cursor.at(Place::Value { is_first_item: true }) });
            self.expect(&["{"], "{", Cursor { nesting: nesting + 1, ..cursor.at(Place::Key { is_first: true }) });
        }
    }

    /// Ends the innermost list or object. If that is the arguments themselves, `end_of_call` does it.
    fn close(&mut self, cursor: Cursor, end_of_call: &'static str) {
        if cursor.nesting == NOT_NESTED {
            self.expect(&[end_of_call], "}", cursor.at(Place::End));
            self.expect(self.format.next_call.as_slice(), "}\"", cursor.at(IN_NAME));
        } else {
            let bracket = if cursor.is_in_list() { "]" } else { "}" };
            let outside = Cursor { nesting: cursor.nesting / 2, ..cursor.at(Place::After(Role::Value)) };
            self.expect(&[bracket], bracket, outside);
        }
    }

    fn read_string(&mut self, cursor: Cursor, string: InString) {
        let (InString { quote, role, partial, has_open_quote }, byte) = (string, self.byte);
        // If `start` and this byte begin a `never` text: as much of it as they are, and the rest.
        let begun = |start: &[u8]| {
            let mut nevers = quote.never.iter().map(|never| never.as_bytes());
            let never = nevers.find(|never| never.get(start.len()) == Some(&byte) && never.starts_with(start))?;
            Some(never.split_at(start.len() + 1))
        };
        let is_own_quote = quote.close.as_bytes() == [byte];
        let inside = |partial| {
            cursor.at(Place::String(InString { partial, has_open_quote: has_open_quote != is_own_quote, ..string }))
        };
        if begun(b"").is_some() {
            self.expect(&[quote.close], "\"", cursor.at(Place::After(role)));
            quote.escapes.iter().for_each(|&(escape, json)| self.expect(&[escape], json, inside(b"")));
        }
        let inside = match begun(partial).or_else(|| begun(b"")) {
            Some((_, [])) => return,
            // In `print('hi')` the second quote closes the first, so any text may follow it.
            Some(_) if is_own_quote && has_open_quote => inside(b""),
            Some((partial, _)) => inside(partial),
            None => inside(b""),
        };
        match byte {
            b'"' | b'\\' => self.arrive(&[b'\\', byte], inside),
            b'\n' => self.arrive(br"\n", inside),
            b'\r' => self.arrive(br"\r", inside),
            b'\t' => self.arrive(br"\t", inside),
            _ if byte.is_ascii_control() => self.arrive(format!("\\u{byte:04x}").as_bytes(), inside),
            _ => self.arrive(&[byte], inside),
        }
    }

    /// Reads the byte as the start of any of `texts`, which stand for `json` and lead to `next`.
    fn expect(&mut self, texts: &[&'static str], json: &str, next: Cursor) {
        for text in texts.iter().map(|text| text.as_bytes()) {
            if text.first().is_none_or(|&first| first == self.byte) {
                self.with_json(json.as_bytes(), |step| step.read(Cursor { pending: text, ..next }));
            }
        }
    }

    /// Reports a reading. A string without an opening mark may begin at once, which is a further reading. It comes
    /// second, so that `12` is a number where the schema would also allow a string.
    fn arrive(&mut self, json: &[u8], cursor: Cursor) {
        self.with_json(json, |step| {
            (step.on_reading)(cursor, step.json);
            let is_bare = |(quote, _): &(&Quote, _)| quote.open.is_empty() && cursor.pending.is_empty();
            for (_, inside) in cursor.strings(step.format).filter(is_bare) {
                step.with_json(b"\"", |step| (step.on_reading)(inside, step.json));
            }
        });
    }

    fn with_json(&mut self, json: &[u8], work: impl FnOnce(&mut Self)) {
        let length = self.json.len();
        self.json.extend_from_slice(json);
        work(self);
        self.json.truncate(length);
    }
}
