//! For each case, prefill beside decode, with a bar for each part. A bar's length is the part's share of the time, and
//! its dark stretch is the time that the part would take at the machine's limit.

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, Drawn, FONT, MEASURED, Panel, legend, text};
use crate::bench::{Outcome, PartFigures, Phase, Summary};

const TITLE: i32 = 38;
const ROW: i32 = 22;
const NAMES_WIDTH: i32 = 124;
/// The length of a bar that takes all the time.
const WHOLE_BAR: f64 = 240.0;
const BEYOND_LIMIT: RGBColor = RGBColor(160, 196, 232);

pub fn panels<'a>(summary: &'a Summary) -> impl Iterator<Item = Panel<'a>> {
    let panel = move |outcome: &'a Outcome| {
        let parts = Phase::Prefill.breakdown(outcome)?.figures(&outcome.limits).len();
        let height = (TITLE + ROW * parts as i32 + 8) as u32;
        Some(Panel { height, draw: Box::new(move |area| draw(area, summary, outcome)) })
    };
    let panels: Vec<_> = summary.outcomes.iter().filter_map(panel).collect();
    let keys = vec![("a part's time at the machine's limit", MEASURED), ("the rest of its time", BEYOND_LIMIT)];
    (!panels.is_empty()).then(|| legend(keys)).into_iter().chain(panels)
}

fn draw(panel: &Area, summary: &Summary, outcome: &Outcome) -> Drawn {
    for (phase, half) in Phase::BOTH.into_iter().zip(panel.split_evenly((1, 2))) {
        let Some(breakdown) = phase.breakdown(outcome) else { continue };
        let title = format!("{}, {:.1} ms", phase.pass(), breakdown.ms_per_pass());
        let label = summary.label(outcome);
        let title = if label.is_empty() || phase == Phase::Decode { title } else { format!("{label}: {title}") };
        // The title may be wider than its half, so it is drawn on the whole.
        let left = half.get_base_pixel().0 - panel.get_base_pixel().0;
        panel.draw_text(&title, &(FONT, 17).into(), (left + 16, 14))?;
        for (row, part) in (0..).zip(breakdown.figures(&outcome.limits)) {
            draw_part(&half, TITLE + row * ROW + ROW / 2, &part)?;
        }
    }
    Ok(())
}

fn draw_part(area: &Area, middle: i32, part: &PartFigures) -> Drawn {
    let end_of = |share: f64| NAMES_WIDTH + (share * WHOLE_BAR).round() as i32;
    let at_limit = part.achieved.map_or(0.0, |achieved| achieved.share_of_limit.min(1.0));
    for (share, colour) in [(part.share_of_time, BEYOND_LIMIT), (part.share_of_time * at_limit, MEASURED)] {
        area.draw(&Rectangle::new([(NAMES_WIDTH, middle - 8), (end_of(share), middle + 8)], colour.filled()))?;
    }
    let rate = part.achieved.map(|achieved| format!(", at {}", achieved.share_in_words())).unwrap_or_default();
    let figures = format!("{:.0}%{rate}", part.share_of_time * 100.0);
    area.draw_text(part.name, &text(HPos::Right), (NAMES_WIDTH - 8, middle))?;
    area.draw_text(&figures, &text(HPos::Left), (end_of(part.share_of_time) + 6, middle))
}
