//! Which columns a table has, what they are called, and what a row puts in them.

use std::collections::{HashMap, HashSet};

use serde_json::json;
use serde_json::value::RawValue;

use super::schema::properties;
use crate::FinishReason;
use crate::batch::result_line::{Call, Output, ResultLine};
use crate::record::call_as_json;
use crate::rows::{Cell, Heading, Row, key};

/// The fields of the input, in the order in which they were first met.
#[derive(Default)]
pub struct InputColumns {
    /// Each one's name, and whether any row has a value in it.
    columns: Vec<(String, bool)>,
    /// Each column's index. A row may repeat a name, so the key also counts the row's earlier fields of that name.
    indexes: HashMap<(String, usize), usize>,
}

impl InputColumns {
    pub fn len(&self) -> usize {
        self.columns.len()
    }

    /// Gives the row's cells, each with the index of its column. `None` if the row could not be read.
    pub fn add(&mut self, row: &Row) -> Option<Vec<(usize, String)>> {
        let mut fields = row.fields.as_ref().ok()?.iter().peekable();
        let (mut cells, mut repeats) = (Vec::new(), HashMap::new());
        for name in row.names.iter() {
            let repeat = *repeats.entry(name).and_modify(|count| *count += 1).or_insert(0);
            let column = *self.indexes.entry((name.clone(), repeat)).or_insert_with(|| {
                self.columns.push((name.clone(), false));
                self.columns.len() - 1
            });
            if let Some(field) = fields.next_if(|field| field.name == *name) {
                self.columns[column].1 = true;
                cells.push((column, field.value.text()));
            }
        }
        Some(cells)
    }

    /// The index and the name of each column that the table has. One with neither a name nor a value is only the trace
    /// of a separator at the end of the input's lines.
    pub fn shown(&self, heading: Option<&Heading>) -> Vec<(usize, String)> {
        let Some(heading) = heading else {
            return self.columns.iter().map(|(name, _)| name.clone()).enumerate().collect();
        };
        let has_value = |column: usize| self.columns.get(column).is_some_and(|&(_, has_value)| has_value);
        heading
            .names
            .iter()
            .cloned()
            .enumerate()
            .filter(|(column, name)| !name.is_empty() || has_value(*column))
            .collect()
    }
}

/// The columns that hold the results. They come after the input's.
pub struct ResultColumns {
    labels: Vec<String>,
    properties: Vec<String>,
    /// Whether a row has an output that is not split into properties.
    has_plain_text: bool,
    has_reasoning: bool,
    has_tools: bool,
    /// The last schema that was met and its properties, since most runs have only one.
    last_schema: (String, Vec<String>),
    has_decimal_comma: bool,
}

/// One of the [`ResultColumns`].
#[derive(Clone, Copy)]
enum Column<'a> {
    Label,
    Confidence,
    Share(&'a str),
    Text,
    FinishReason,
    Reasoning,
    ToolCalls,
    Property(&'a str),
    Error,
}

impl<'a> Column<'a> {
    fn name(self) -> &'a str {
        match self {
            Self::Label => "label",
            Self::Confidence => "confidence",
            Self::Text => "text",
            Self::FinishReason => "finish_reason",
            Self::Reasoning => "reasoning",
            Self::ToolCalls => "tool_calls",
            Self::Error => "error",
            Self::Share(name) | Self::Property(name) => name,
        }
    }
}

impl ResultColumns {
    pub fn new(labels: &[String], json_schema: Option<&str>, has_decimal_comma: bool) -> Self {
        let properties = json_schema.map(properties).unwrap_or_default();
        Self {
            labels: labels.to_vec(),
            properties,
            has_plain_text: false,
            has_reasoning: false,
            has_tools: false,
            last_schema: Default::default(),
            has_decimal_comma,
        }
    }

    pub fn len(&self) -> usize {
        self.columns().len()
    }

    pub fn may_have_numbers(&self) -> bool {
        !self.labels.is_empty() || !self.properties.is_empty()
    }

    fn columns(&self) -> Vec<Column<'_>> {
        let mut columns = Vec::new();
        if !self.labels.is_empty() {
            columns.extend([Column::Label, Column::Confidence]);
        } else if self.has_plain_text || self.properties.is_empty() {
            columns.extend([Column::Text, Column::FinishReason]);
        }
        columns.extend(self.labels.iter().map(|label| Column::Share(label)));
        columns.extend(self.properties.iter().map(|property| Column::Property(property)));
        columns.extend(self.has_tools.then_some(Column::ToolCalls));
        columns.extend(self.has_reasoning.then_some(Column::Reasoning));
        columns.push(Column::Error);
        columns
    }

    /// Adds the columns that this result needs.
    pub fn add(&mut self, result: &ResultLine) {
        let is_split = self.see_schema(result);
        let is_other_value = |choice: &Output| !choice.text.trim_start().starts_with('{') && is_whole(choice);
        self.has_plain_text |= result.choices.iter().any(|choice| !is_split || is_other_value(choice));
        self.has_reasoning |= result.choices.iter().any(|choice| choice.reasoning.is_some());
        self.has_tools |= result.settings.tools.is_some();
    }

    /// Whether the row has a schema with properties. Those become columns, unless they are already.
    fn see_schema(&mut self, result: &ResultLine) -> bool {
        let Some(schema) = result.settings.json_schema.as_deref().map(RawValue::get) else { return false };
        if self.last_schema.0 != schema {
            self.last_schema = (schema.to_owned(), properties(schema));
            let known: HashSet<_> = self.properties.iter().cloned().collect();
            self.properties.extend(self.last_schema.1.iter().filter(|name| !known.contains(*name)).cloned());
        }
        !self.last_schema.1.is_empty()
    }

    /// Adds these columns' names to a header. A name that is taken gets a number, as in `label_2`, and is returned with
    /// its new form.
    pub fn append_names(&self, header: &mut Vec<String>) -> Vec<(String, String)> {
        let mut taken: HashSet<_> = header.iter().map(|name| key(name)).collect();
        let columns = self.columns();
        let mut names = vec![String::new(); columns.len()];
        // Our own names come first, so that `error` holds the errors even if a label has that name.
        let mut order: Vec<_> = (0..columns.len()).collect();
        order.sort_by_key(|&index| matches!(columns[index], Column::Share(_) | Column::Property(_)));
        for index in order {
            let wanted = columns[index].name();
            let mut candidates =
                std::iter::once(wanted.to_owned()).chain((2..).map(|number| format!("{wanted}_{number}")));
            names[index] = candidates.find(|name| taken.insert(key(name))).expect("the numbers do not end");
        }
        header.extend(names.iter().cloned());
        let named = columns.iter().map(|column| column.name().to_owned()).zip(names);
        named.filter(|(wanted, given)| wanted != given).collect()
    }

    /// One row of cells for each of the result's choices, or one for its error.
    pub fn cells(&mut self, result: &ResultLine) -> Vec<Vec<String>> {
        let is_split = self.see_schema(result);
        if result.choices.is_empty() {
            let error = |column| result.error.clone().filter(|_| matches!(column, Column::Error)).unwrap_or_default();
            return vec![self.columns().into_iter().map(error).collect()];
        }
        result.choices.iter().map(|choice| self.cells_of(result, choice, is_split)).collect()
    }

    fn cells_of(&self, result: &ResultLine, choice: &Output, is_split: bool) -> Vec<String> {
        let object =
            is_split.then(|| serde_json::from_str::<HashMap<String, Box<RawValue>>>(&choice.text).ok()).flatten();
        let share = |label: &str| result.labels.get(label).map(|share| self.number(share.to_string()));
        let cell = |column| match column {
            Column::Label | Column::Text => Some(choice.text.clone()),
            Column::Confidence => share(&choice.text),
            Column::Share(label) => share(label),
            Column::FinishReason => json!(choice.finish_reason).as_str().map(String::from),
            Column::Reasoning => choice.reasoning.clone(),
            Column::ToolCalls => calls(choice),
            Column::Property(name) => object.as_ref()?.get(name).map(|value| self.property(value)),
            Column::Error => (is_split && object.is_none() && !is_whole(choice)).then(|| cut_off(choice)),
        };
        self.columns().into_iter().map(|column| cell(column).unwrap_or_default()).collect()
    }

    /// A list or an object stays JSON, without the spaces that the model put in it.
    fn property(&self, value: &RawValue) -> String {
        match value.get() {
            "null" => String::new(),
            number if number.parse::<f64>().is_ok() => self.number(number.to_owned()),
            _ => Cell::of_json(value.to_owned()).map_or_else(|_| value.get().into(), |cell| cell.text()),
        }
    }

    fn number(&self, digits: String) -> String {
        if self.has_decimal_comma { digits.replace('.', ",") } else { digits }
    }
}

/// Whether an output under a schema is a whole value.
fn is_whole(choice: &Output) -> bool {
    matches!(choice.finish_reason, FinishReason::Eos | FinishReason::ToolCalls)
}

/// A JSON list, in which the arguments are objects and so can be read at a glance.
fn calls(choice: &Output) -> Option<String> {
    let spelled = |Call { function }: &Call| call_as_json(&function.name, &function.arguments);
    (!choice.tool_calls.is_empty())
        .then(|| format!("[{}]", Vec::from_iter(choice.tool_calls.iter().map(spelled)).join(",")))
}

fn cut_off(choice: &Output) -> String {
    let cause = match choice.finish_reason {
        FinishReason::Length => "by max_tokens; raise -n",
        FinishReason::Context => "where the context is full; shorten the prompt",
        _ => "by a stop text; leave that out",
    };
    format!("the JSON was cut off {cause}. It began: {}", choice.text)
}
