//! Columns, as kubectl prints them.

use std::io;

use console::{Alignment, measure_text_width, pad_str};
use okdctl_proto::text::printable;

use super::{Line, Out};

const GAP: usize = 3;

/// Keeps its widths, so that the rows of a watch line up with the first.
#[derive(Default)]
pub struct Table {
    widths: Vec<usize>,
}

impl Table {
    pub fn print(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
        let fill = |cell: String| if cell.is_empty() { "-".into() } else { printable(&cell).into_owned() };
        let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.into_iter().map(fill).collect()).collect();
        for row in &rows {
            self.widths.resize(row.len().max(self.widths.len()), 0);
            self.widths.iter_mut().zip(row).for_each(|(width, cell)| *width = measure_text_width(cell).max(*width));
        }
        let line = |row: &Vec<String>| {
            let cells =
                row.iter().zip(&self.widths).map(|(cell, width)| pad_str(cell, width + GAP, Alignment::Left, None));
            Line::new().plain(cells.collect::<String>())
        };
        Out::Stdout.print(&rows.iter().map(line).collect::<Vec<_>>())
    }
}

pub fn header(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}
