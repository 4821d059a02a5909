//! Aligned columns, for the terminal and for Markdown.

pub struct Table {
    /// The first row is the header.
    rows: Vec<Vec<String>>,
    text_column: Option<usize>,
}

impl Table {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> Self {
        Self { rows: vec![header.into_iter().map(String::from).collect()], text_column: None }
    }

    /// Aligns this column as text, even if its cells look like numbers.
    pub fn with_text_in(self, column: usize) -> Self {
        Self { text_column: Some(column), ..self }
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }

    fn is_numeric(&self, column: usize) -> bool {
        let starts_as_a_number = |cell: &str| cell.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c));
        self.text_column != Some(column)
            && self.rows[1..].iter().all(|row| row[column].is_empty() || starts_as_a_number(&row[column]))
    }

    pub fn plain(&self) -> String {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let columns: Vec<_> = (0..self.rows[0].len()).map(|column| (self.is_numeric(column), width(column))).collect();
        let pad = |(column, cell): (usize, &String)| match columns[column] {
            (true, width) => format!("{cell:>width$}"),
            (false, width) => format!("{cell:width$}"),
        };
        let line = |row: &Vec<String>| row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ");
        self.rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
    }

    pub fn markdown(&self) -> String {
        let line = |row: &Vec<String>| {
            format!("| {} |\n", row.iter().map(|cell| markdown_text(cell)).collect::<Vec<_>>().join(" | "))
        };
        let rule: String =
            (0..self.rows[0].len()).map(|column| if self.is_numeric(column) { "--:|" } else { "---|" }).collect();
        format!("{}|{rule}\n{}", line(&self.rows[0]), self.rows[1..].iter().map(line).collect::<String>())
    }
}

/// Escapes what Markdown would take as markup.
pub fn markdown_text(text: &str) -> String {
    text.chars().flat_map(|c| r"\`*_[]<>|#&~".contains(c).then_some('\\').into_iter().chain([c])).collect()
}
