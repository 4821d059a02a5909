//! A run as an SVG picture: a heading, and then one panel below another.

mod profile;
mod rates;
mod sweeps;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Summary;
use crate::error::{Result, fault};

/// The picture's width without the labels of the cases.
const BASE_WIDTH: u32 = 920;
const CHARACTER_WIDTH: u32 = 8;
const HEADING: u32 = 56;
const MEASURED: RGBColor = RGBColor(31, 104, 178);
const ORANGE: RGBColor = RGBColor(226, 120, 20);
const FONT: &str = "sans-serif";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

struct Panel<'a> {
    height: u32,
    draw: Box<dyn Fn(&Area) -> Drawn + 'a>,
}

pub fn plot(summary: &Summary) -> Result<String> {
    let mut svg = String::new();
    draw(summary, &mut svg).map_err(|why| fault!(Io, "cannot draw the plot: {why}"))?;
    Ok(svg)
}

fn draw(summary: &Summary, svg: &mut String) -> Drawn {
    let panels: Vec<_> =
        rates::panels(summary).chain(sweeps::panels(summary)).chain(profile::panels(summary)).collect();
    let height = HEADING + panels.iter().map(|panel| panel.height).sum::<u32>();
    let page = SVGBackend::with_string(svg, (label_width(summary) + BASE_WIDTH, height)).into_drawing_area();
    page.fill(&WHITE)?;
    page.draw_text(&summary.heading[0], &(FONT, 22).into(), (16, 12))?;
    page.draw_text(&summary.heading[1], &(FONT, 16).into(), (16, 36))?;
    let mut rest = page.margin(HEADING, 0, 0, 0);
    for panel in panels {
        let (area, below) = rest.split_vertically(panel.height);
        (panel.draw)(&area)?;
        rest = below;
    }
    page.present()
}

fn label_width(summary: &Summary) -> u32 {
    let longest = summary.outcomes.iter().map(|outcome| summary.label(outcome).len()).max().unwrap_or(0);
    (longest as u32 + 3) * CHARACTER_WIDTH
}

/// Small text that is centred on its line, and has its `side` at the given point.
fn text(side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center))
}

/// A row of coloured squares with their meanings.
fn legend<'a>(keys: Vec<(&'a str, RGBColor)>) -> Panel<'a> {
    let draw = move |area: &Area| {
        let mut left = 16;
        for (name, colour) in &keys {
            area.draw(&Rectangle::new([(left, 5), (left + 12, 17)], colour.filled()))?;
            area.draw_text(name, &text(HPos::Left), (left + 17, 12))?;
            left += 40 + 6 * name.len() as i32;
        }
        Ok(())
    };
    Panel { height: 24, draw: Box::new(draw) }
}
