//! A list of texts as Python prints it, which is what pandas writes into a cell.

use std::str::Chars;

/// Reads a list, a tuple, a set or a NumPy array: `['a', "it's"]`, `('a',)`, `{'a'}` or `['a' 'b']`.
pub fn python_list(text: &str) -> Option<Vec<String>> {
    let mut letters = text.trim().chars();
    let brackets = (letters.next()?, letters.next_back()?);
    let (mut texts, mut has_comma) = (Vec::new(), false);
    while let Some(letter) = letters.next() {
        match letter {
            '\'' | '"' => texts.push(string(&mut letters, letter)?),
            ',' if !texts.is_empty() => has_comma = true,
            _ if letter.is_whitespace() => {}
            _ => return None,
        }
    }
    // `("a")`, `()` and `{}` are more likely to be pieces of code.
    let is_list = brackets == ('[', ']')
        || (brackets == ('(', ')') && has_comma)
        || (brackets == ('{', '}') && !texts.is_empty());
    is_list.then_some(texts)
}

/// The rest of a string whose opening `quote` has been read.
fn string(letters: &mut Chars, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        match letters.next()? {
            '\\' => text.push(escaped(letters)?),
            letter if letter == quote => return Some(text),
            letter => text.push(letter),
        }
    }
}

/// The letter that an escape stands for. Its backslash has been read.
fn escaped(letters: &mut Chars) -> Option<char> {
    let digits = match letters.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        letter @ ('\\' | '\'' | '"') => return Some(letter),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    char::from_u32((0..digits).try_fold(0, |code, _| Some(code << 4 | letters.next()?.to_digit(16)?))?)
}
