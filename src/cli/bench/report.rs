//! A benchmark's results as text.

use std::collections::HashSet;

use nextok::internal::bench::{Figures, Limits, Outcome, Percentiles, Phase, Summary};
use serde_json::{Map, Value};

use crate::cli::table::{Table, markdown_text};

pub fn plain(summary: &Summary) -> String {
    let sections = sections(summary).into_iter().map(|(title, table)| format!("\n{title}\n{}", table.plain()));
    summary.heading.join("\n") + "\n" + &sections.collect::<String>()
}

pub fn markdown(summary: &Summary) -> String {
    let sections = sections(summary).into_iter().map(|(title, table)| format!("\n**{title}**\n\n{}", table.markdown()));
    markdown_text(&summary.heading.join(": ")) + "\n" + &sections.collect::<String>()
}

fn sections(summary: &Summary) -> Vec<(&'static str, Table)> {
    let phases = [Phase::Prefill, Phase::Decode].into_iter().filter_map(|phase| phase_table(summary, phase));
    // A CPU's limits depend on the threads, and an accelerator's on the type that it multiplies in.
    let is_cpu = summary.outcomes[0].machine.accelerator.is_none();
    let columns =
        if is_cpu { &["threads", "GB/s", "GFLOP/s", "8-bit GOP/s"][..] } else { &["weights", "GB/s", "GFLOP/s"] };
    let (mut limits, mut listed) = (Table::new(columns.iter().copied()), HashSet::new());
    for &Outcome { threads, weights, limits: Limits { gb_per_s, gflop_per_s, gop_per_s }, .. } in summary.outcomes {
        let key = if is_cpu { threads.to_string() } else { weights.to_owned() };
        if listed.insert(key.clone()) {
            limits
                .push([key, figure(gb_per_s), figure(gflop_per_s), figure(gop_per_s)].into_iter().take(columns.len()));
        }
    }
    phases.chain([("This machine's limits", limits)]).collect()
}

fn phase_table(summary: &Summary, phase: Phase) -> Option<(&'static str, Table)> {
    let cases = summary.cases(phase);
    let has_baseline = cases.iter().any(|(_, figures)| figures.baseline.is_some());
    let row = |(outcome, Figures { rate, spread, achieved, baseline }): &(&Outcome, Figures)| {
        let mut cells: Vec<_> = summary.swept.iter().map(|&(name, value)| (name, value(outcome))).collect();
        cells.push(("tokens/s", format!("{} ±{:.0}%", figure(*rate), spread * 100.0)));
        let change = baseline.map(|(_, change)| format!("{:+.1}%", change * 100.0));
        cells.extend(has_baseline.then(|| ("change", change.unwrap_or_default())));
        let (measured, Percentiles { p50, p95, p99 }) = (&outcome.measurement, outcome.measurement.inter_token_ms);
        match phase {
            Phase::Prefill => cells.extend([
                ("first ms", figure(measured.ttft_ms.p50)),
                ("load ms", figure(outcome.load_ms)),
                ("peak MiB", outcome.peak_memory_mb.map(figure).unwrap_or_default()),
            ]),
            Phase::Decode => cells.extend([
                ("ms p50/95/99", [p50, p95, p99].map(figure).join("/")),
                ("sampling", format!("{:.1}%", measured.sampling_share * 100.0)),
            ]),
        }
        let bound = format!("{:.0}% {}", achieved.share_of_limit * 100.0, achieved.bound_by.unwrap_or_default());
        cells.extend([
            ("GB/s", figure(achieved.gb_per_s)),
            ("GFLOP/s", figure(achieved.gflop_per_s)),
            ("of limit", bound),
        ]);
        cells
    };
    let mut table = Table::new(row(cases.first()?).into_iter().map(|(name, _)| name));
    cases.iter().for_each(|case| table.push(row(case).into_iter().map(|(_, cell)| cell)));
    Some((phase.title(cases[0].0), table))
}

/// Three digits or more.
fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 99.95) + usize::from(value < 9.995))
}

/// The fields of the JSON, with a column such as `ttft_ms.p50` for each one that is nested.
pub fn csv(outcomes: &[Outcome]) -> String {
    let rows: Vec<_> = outcomes.iter().map(flatten).collect();
    let columns: Map<_, _> = rows.iter().flatten().map(|(name, _)| (name.clone(), Value::Null)).collect();
    let cell = |value: Option<&Value>| match value {
        // A spreadsheet would run such a text as a formula.
        Some(Value::String(text)) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => format!("'{text}"),
        Some(Value::String(text)) => text.clone(),
        Some(Value::Null) | None => String::new(),
        Some(other) => other.to_string(),
    };
    let records = rows.iter().map(|row| columns.keys().map(|name| cell(row.get(name))).collect::<Vec<_>>());
    let mut writer = csv::Writer::from_writer(Vec::new());
    for record in [columns.keys().cloned().collect()].into_iter().chain(records) {
        writer.write_record(record).expect("memory takes any record, and all have one length");
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

fn flatten(outcome: &Outcome) -> Map<String, Value> {
    let Ok(Value::Object(fields)) = serde_json::to_value(outcome) else { return Map::new() };
    let columns = fields.into_iter().flat_map(|(name, value)| match value {
        Value::Object(inner) => inner.into_iter().map(|(part, value)| (format!("{name}.{part}"), value)).collect(),
        value => vec![(name, value)],
    });
    columns.collect()
}
