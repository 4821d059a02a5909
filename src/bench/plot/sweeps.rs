//! Latency against context for a sweep over depth, and against throughput for one over batch size.

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, Drawn, FONT, MEASURED, ORANGE, Panel, text};
use crate::bench::{Curve, Point, Summary, Sweep};

const CHART_HEIGHT: u32 = 320;
const KEY_HEIGHT: u32 = 20;
const COLOURS: [RGBColor; 6] =
    [MEASURED, ORANGE, RGBColor(46, 139, 87), RGBColor(176, 48, 96), RGBColor(110, 84, 160), RGBColor(96, 96, 96)];

pub fn panels<'a>(summary: &'a Summary) -> impl Iterator<Item = Panel<'a>> {
    let sweeps = [Sweep::Depth, Sweep::Batch].into_iter().map(|sweep| (sweep, sweep.curves(summary)));
    sweeps.filter(|(_, curves)| !curves.is_empty()).map(move |(sweep, curves)| Panel {
        height: CHART_HEIGHT + KEY_HEIGHT * curves.len() as u32,
        draw: Box::new(move |area| draw(area, summary, sweep, &curves)),
    })
}

fn draw(panel: &Area, summary: &Summary, sweep: Sweep, curves: &[Curve]) -> Drawn {
    let (title, x_axis) = match sweep {
        Sweep::Depth => ("Latency against context", "tokens in the cache"),
        Sweep::Batch => ("Latency against throughput, by batch size", "tokens/s"),
    };
    let decoding = summary.outcomes.iter().filter(|outcome| outcome.case.decode_steps > 0).count();
    let y_axis = match decoding {
        0 => "ms a prefill",
        _ if decoding == summary.outcomes.len() => "ms a decoding step",
        _ => "ms a step, or a prefill where steps is 0",
    };
    let most = |value: fn(&Point) -> f64| curves.iter().flat_map(|curve| &curve.points).map(value).fold(1e-3, f64::max);
    let (top, keys) = panel.split_vertically(CHART_HEIGHT);
    let mut chart = ChartBuilder::on(&top)
        .caption(title, (FONT, 19))
        .margin(10)
        .margin_right(60)
        .x_label_area_size(44)
        .y_label_area_size(70)
        .build_cartesian_2d(0.0..1.05 * most(|point| point.x), 0.0..1.15 * most(|point| point.latency_ms))?;
    let mut axes = chart.configure_mesh();
    axes.disable_mesh().label_style((FONT, 15)).x_desc(x_axis).y_desc(y_axis);
    axes.x_label_formatter(&|x| format!("{x:.0}")).draw()?;

    let area = chart.plotting_area();
    let place = |point: &Point| (point.x, point.latency_ms);
    for ((row, curve), colour) in (0..).zip(curves).zip(COLOURS.iter().cycle()) {
        area.draw(&PathElement::new(curve.points.iter().map(place).collect::<Vec<_>>(), colour.stroke_width(2)))?;
        for point in &curve.points {
            let note = match sweep {
                Sweep::Batch => point.swept.to_string(),
                Sweep::Depth if curves.len() == 1 => format!("{:.1}", point.latency_ms),
                // The figures of curves that lie close together would be drawn over each other.
                Sweep::Depth => String::new(),
            };
            let mark = EmptyElement::at(place(point)) + Circle::new((0, 0), 3, colour.filled());
            area.draw(&(mark + Text::new(note, (-4, -14), text(HPos::Center))))?;
        }
        let mut key = vec![curve.label.clone()];
        if sweep == Sweep::Batch {
            area.draw(&Circle::new(place(&curve.points[curve.knee()]), 7, colour.stroke_width(2)))?;
            key.push(format!("knee at {}", curve.knee_in_words()));
        }
        key.retain(|part| !part.is_empty());
        if !key.is_empty() {
            let middle = row * KEY_HEIGHT as i32 + 8;
            keys.draw(&Rectangle::new([(80, middle - 6), (92, middle + 6)], colour.filled()))?;
            keys.draw_text(&key.join(": "), &text(HPos::Left), (98, middle))?;
        }
    }
    Ok(())
}
