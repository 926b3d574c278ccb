//! Prints what a case has measured.

use serde_json::json;

/// Prints the median and the range of each named list of samples: a line for each, or one JSON object for all.
pub fn print_figures<'a>(
    case: &str,
    rounds: u8,
    figures: impl IntoIterator<Item = (&'a str, Vec<f64>)>,
    as_json: bool,
) {
    let mut report = json!({"case": case, "rounds": rounds});
    for (name, samples) in figures {
        let Some([least, median, most]) = summarize(samples) else { continue };
        report[name] = median.into();
        report["range"][name] = json!([least, most]);
        if !as_json {
            println!("{case:<15} {name:<24}{median:>9.3}  ({least:.3} to {most:.3})");
        }
    }
    if as_json {
        println!("{report}");
    }
}

/// The least, the median and the most, to four places.
fn summarize(mut samples: Vec<f64>) -> Option<[f64; 3]> {
    samples.sort_by(f64::total_cmp);
    let last = samples.len().checked_sub(1)?;
    let median = f64::midpoint(samples[last / 2], samples[last.div_ceil(2)]);
    Some([samples[0], median, samples[last]].map(|figure| (figure * 1e4).round() / 1e4))
}
