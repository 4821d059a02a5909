//! A run as an SVG picture: for each phase, a bar for each case in front of the machine's limit.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Figures, Outcome, Phase, Summary};
use crate::error::{Result, fault};

const BARS_WIDTH: u32 = 600;
/// For the figures to the right of the longest bar.
const FIGURES_WIDTH: u32 = 210;
const CHARACTER_WIDTH: u32 = 8;
const HEADING: u32 = 78;
const AXIS_AND_TITLE: u32 = 76;
const BAR: u32 = 26;
const MEASURED: RGBColor = RGBColor(31, 104, 178);
const LIMIT: RGBColor = RGBColor(222, 229, 237);
const EARLIER: RGBColor = RGBColor(226, 120, 20);
const FONT: &str = "sans-serif";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub fn plot(summary: &Summary) -> Result<String> {
    let mut svg = String::new();
    draw(summary, &mut svg).map_err(|why| fault!(Io, "cannot draw the plot: {why}"))?;
    Ok(svg)
}

fn draw(summary: &Summary, svg: &mut String) -> Drawn {
    let phases = [Phase::Prefill, Phase::Decode].map(|phase| (phase, summary.cases(phase)));
    let height = |bars: usize| if bars == 0 { 0 } else { AXIS_AND_TITLE + BAR * bars as u32 };
    let total = HEADING + phases.iter().map(|(_, cases)| height(cases.len())).sum::<u32>();
    let page =
        SVGBackend::with_string(svg, (label_width(summary) + BARS_WIDTH + FIGURES_WIDTH, total)).into_drawing_area();
    page.fill(&WHITE)?;
    page.draw_text(&summary.heading[0], &(FONT, 22).into(), (16, 12))?;
    page.draw_text(&summary.heading[1], &(FONT, 16).into(), (16, 36))?;
    let has_baseline = summary.outcomes.iter().any(|outcome| outcome.baseline.is_some());
    let keys = [("measured", MEASURED), ("machine's limit", LIMIT), ("baseline", EARLIER)];
    for (left, (name, colour)) in (16..).step_by(130).zip(&keys[..2 + usize::from(has_baseline)]) {
        page.draw(&Rectangle::new([(left, 57), (left + 12, 69)], colour.filled()))?;
        page.draw_text(name, &(FONT, 15).into(), (left + 17, 58))?;
    }
    let mut rest = page.margin(HEADING, 0, 0, 0);
    for (phase, cases) in phases.iter().filter(|(_, cases)| !cases.is_empty()) {
        let (panel, below) = rest.split_vertically(height(cases.len()));
        draw_phase(&panel, summary, *phase, cases)?;
        rest = below;
    }
    page.present()
}

fn label(summary: &Summary, outcome: &Outcome) -> String {
    let parts = summary.swept.iter().map(|(name, value)| format!("{name} {}", value(outcome)));
    parts.collect::<Vec<_>>().join(", ")
}

fn label_width(summary: &Summary) -> u32 {
    let longest = summary.outcomes.iter().map(|outcome| label(summary, outcome).len()).max().unwrap_or(0);
    (longest as u32 + 3) * CHARACTER_WIDTH
}

fn draw_phase(panel: &Area, summary: &Summary, phase: Phase, cases: &[(&Outcome, Figures)]) -> Drawn {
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

    let text = |side| TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center));
    let area = chart.plotting_area();
    for (row, (outcome, figures)) in cases.iter().enumerate() {
        let (top, middle, bottom) = (row as f64 + 0.15, row as f64 + 0.5, row as f64 + 0.85);
        for (length, colour) in [(limit(figures), LIMIT), (figures.rate, MEASURED)] {
            area.draw(&Rectangle::new([(0.0, top), (length, bottom)], colour.filled()))?;
        }
        if let Some((earlier, _)) = figures.baseline {
            area.draw(&PathElement::new([(earlier, top), (earlier, bottom)], EARLIER.stroke_width(3)))?;
        }
        let (share, bound) = (figures.achieved.share_of_limit * 100.0, figures.achieved.bound_by.unwrap_or_default());
        let figure = format!("{:.0}, {share:.0}% of {bound}", figures.rate);
        area.draw(&(EmptyElement::at((reach(figures), middle)) + Text::new(figure, (8, 0), text(HPos::Left))))?;
        area.draw(&(EmptyElement::at((0.0, middle)) + Text::new(label(summary, outcome), (-8, 0), text(HPos::Right))))?;
    }
    Ok(())
}
