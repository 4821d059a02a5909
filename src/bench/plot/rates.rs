//! For each phase, a bar for each case in front of the machine's limit.

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, Drawn, FONT, MEASURED, ORANGE, Panel, label_width, legend, text};
use crate::bench::{Figures, Outcome, Phase, Summary};

/// The room for the figures to the right of the longest bar.
const FIGURES_WIDTH: u32 = 260;
const AXIS_AND_TITLE: u32 = 76;
const BAR: u32 = 26;
const LIMIT: RGBColor = RGBColor(222, 229, 237);

pub fn panels<'a>(summary: &'a Summary) -> impl Iterator<Item = Panel<'a>> {
    let mut keys = vec![("measured", MEASURED), ("machine's limit", LIMIT)];
    if summary.outcomes.iter().any(|outcome| outcome.baseline.is_some()) {
        keys.push(("baseline", ORANGE));
    }
    let phases = Phase::BOTH.into_iter().map(|phase| (phase, summary.cases(phase)));
    let panels = phases.filter(|(_, cases)| !cases.is_empty()).map(move |(phase, cases)| Panel {
        height: AXIS_AND_TITLE + BAR * cases.len() as u32,
        draw: Box::new(move |area| draw(area, summary, phase, &cases)),
    });
    [legend(keys)].into_iter().chain(panels)
}

fn draw(panel: &Area, summary: &Summary, phase: Phase, cases: &[(&Outcome, Figures)]) -> Drawn {
    let limit = |figures: &Figures| figures.rate / figures.achieved.share_of_limit.max(1e-3);
    let reach = |figures: &Figures| limit(figures).max(figures.rate).max(figures.baseline.unwrap_or_default().0);
    let longest = cases.iter().map(|(_, figures)| reach(figures)).fold(1.0, f64::max);

    let mut chart = ChartBuilder::on(panel)
        .caption(format!("{}, tokens/s", phase.title(cases[0].0)), (FONT, 19))
        .margin(10)
        .margin_left(label_width(summary))
        .margin_right(FIGURES_WIDTH)
        .x_label_area_size(24)
        .build_cartesian_2d(0.0..longest, cases.len() as f64..0.0)?;
    let mut axes = chart.configure_mesh();
    axes.disable_mesh().label_style((FONT, 15)).x_label_formatter(&|rate| format!("{rate:.0}")).draw()?;

    let area = chart.plotting_area();
    for (row, (outcome, figures)) in cases.iter().enumerate() {
        let [top, middle, bottom] = [0.15, 0.5, 0.85].map(|offset| row as f64 + offset);
        for (length, colour) in [(limit(figures), LIMIT), (figures.rate, MEASURED)] {
            area.draw(&Rectangle::new([(0.0, top), (length, bottom)], colour.filled()))?;
        }
        if let Some((earlier, _)) = figures.baseline {
            area.draw(&PathElement::new([(earlier, top), (earlier, bottom)], ORANGE.stroke_width(3)))?;
        }
        let figure = format!("{:.0}, {}", figures.rate, figures.achieved.share_in_words());
        area.draw(&(EmptyElement::at((reach(figures), middle)) + Text::new(figure, (8, 0), text(HPos::Left))))?;
        area.draw(&(EmptyElement::at((0.0, middle)) + Text::new(summary.label(outcome), (-8, 0), text(HPos::Right))))?;
    }
    Ok(())
}
