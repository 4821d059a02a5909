//! A benchmark's results as text.

use std::collections::HashSet;

use nextok::internal::batch::is_formula;
use nextok::internal::bench::{Achieved, Figures, Limits, Outcome, Percentiles, Phase, Summary, Sweep};
use serde_json::{Map, Value};

use crate::cli::table::{Table, markdown_text};

pub fn plain(summary: &Summary) -> String {
    let sections = sections(summary).into_iter().map(|(title, table)| format!("\n{title}\n{}", table.plain()));
    summary.heading.join("\n") + "\n" + &sections.collect::<String>()
}

pub fn markdown(summary: &Summary) -> String {
    let sections = sections(summary)
        .into_iter()
        .map(|(title, table)| format!("\n**{}**\n\n{}", markdown_text(&title), table.markdown()));
    markdown_text(&summary.heading.join(": ")) + "\n" + &sections.collect::<String>()
}

/// A table under its title.
type Section = (String, Table);

fn sections(summary: &Summary) -> Vec<Section> {
    let phases = Phase::BOTH.into_iter().filter_map(|phase| phase_table(summary, phase));
    let profiles =
        summary.outcomes.iter().flat_map(|outcome| Phase::BOTH.map(|phase| profile_table(summary, outcome, phase)));
    phases.chain(knee_table(summary)).chain(profiles.flatten()).chain([limits_table(summary)]).collect()
}

fn limits_table(summary: &Summary) -> Section {
    // A CPU's limits depend on the threads, and an accelerator's on the type that it multiplies in.
    let is_cpu = summary.outcomes[0].machine.accelerator.is_none();
    let columns = if is_cpu {
        &["threads", "memory GB/s", "float GFLOP/s", "8-bit GOP/s"][..]
    } else {
        &["weights", "memory GB/s", "float GFLOP/s"]
    };
    let (mut limits, mut listed) = (Table::new(columns.iter().copied()), HashSet::new());
    for &Outcome { threads, weights, limits: Limits { gb_per_s, gflop_per_s, gop_per_s }, .. } in summary.outcomes {
        let key = if is_cpu { threads.to_string() } else { weights.to_owned() };
        if listed.insert(key.clone()) {
            limits
                .push([key, figure(gb_per_s), figure(gflop_per_s), figure(gop_per_s)].into_iter().take(columns.len()));
        }
    }
    ("This machine's limits".into(), limits)
}

fn knee_table(summary: &Summary) -> Option<Section> {
    let curves = Sweep::Batch.curves(summary);
    let skipped = usize::from(curves.first()?.label.is_empty());
    let mut table = Table::new(["case", "knee", "tokens/s", "ms"].into_iter().skip(skipped));
    for curve in curves {
        let knee = curve.points[curve.knee()];
        table.push(
            [curve.label.clone(), curve.knee_in_words(), figure(knee.x), figure(knee.latency_ms)]
                .into_iter()
                .skip(skipped),
        );
    }
    Some(("The knee: the batch with the most throughput for its latency".into(), table))
}

fn profile_table(summary: &Summary, outcome: &Outcome, phase: Phase) -> Option<Section> {
    let breakdown = phase.breakdown(outcome)?;
    let mut table = Table::new(["part", "ms", "of time", "GB/s", "GFLOP/s", "of limit"]);
    for part in breakdown.figures(&outcome.limits) {
        let times = [part.name.to_owned(), figure(part.ms_per_pass), format!("{:.1}%", part.share_of_time * 100.0)];
        table.push(times.into_iter().chain(part.achieved.as_ref().map(achieved_cells).unwrap_or_default()));
    }
    let case = summary.label_in_brackets(outcome);
    let mut title = format!("{}{case}: {} ms", phase.pass(), figure(breakdown.ms_per_pass()));
    let profiled = outcome.measurement.profiled.as_ref().filter(|_| phase == Phase::Decode);
    if let Some((calls, balance)) = profiled.and_then(|counts| counts.parallel_calls.zip(counts.decode_balance)) {
        title += &format!(", {calls} parallel calls, thread balance {balance:.2} (1 is even)");
    }
    Some((title, table))
}

fn achieved_cells(achieved: &Achieved) -> [String; 3] {
    [figure(achieved.gb_per_s), figure(achieved.gflop_per_s), achieved.share_in_words()]
}

fn phase_table(summary: &Summary, phase: Phase) -> Option<Section> {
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
        cells.extend(["GB/s", "GFLOP/s", "of limit"].into_iter().zip(achieved_cells(achieved)));
        cells
    };
    let mut table = Table::new(row(cases.first()?).into_iter().map(|(name, _)| name));
    cases.iter().for_each(|case| table.push(row(case).into_iter().map(|(_, cell)| cell)));
    Some((phase.title(cases[0].0).into(), table))
}

/// Formats a number with two decimals below 10, one below 100, and none from there on.
fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 99.95) + usize::from(value < 9.995))
}

/// These come last, so that the other columns stay where scripts have always found them.
const LAST_COLUMNS: [&str; 3] = ["depth", "kv", "arithmetic"];

/// The fields of the JSON, with a column such as `ttft_ms.p50` for each one that is nested.
pub fn csv(outcomes: &[Outcome]) -> String {
    let rows: Vec<_> = outcomes.iter().map(flatten).collect();
    let mut columns: Map<_, _> = rows.iter().flatten().map(|(name, _)| (name.clone(), Value::Null)).collect();
    for name in LAST_COLUMNS {
        columns.shift_remove(name);
        columns.insert(name.into(), Value::Null);
    }
    let cell = |value: Option<&Value>| match value {
        Some(Value::String(text)) if is_formula(text) => format!("'{text}"),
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
    let Ok(Value::Object(mut fields)) = serde_json::to_value(outcome) else { return Map::new() };
    // The JSON leaves these out where they have their defaults.
    fields.insert("kv".into(), outcome.numerics.kv.name().into());
    fields.insert("arithmetic".into(), outcome.numerics.arithmetic.into());
    fields.into_iter().flat_map(|(name, value)| columns_of(name, value)).collect()
}

fn columns_of(name: String, value: Value) -> Vec<(String, Value)> {
    match value {
        Value::Object(inner) => {
            inner.into_iter().flat_map(|(part, value)| columns_of(format!("{name}.{part}"), value)).collect()
        }
        value => vec![(name, value)],
    }
}
