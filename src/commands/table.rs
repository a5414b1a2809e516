//! Prints rows under a header, in columns as wide as their contents.

use std::io::{self, Write};

pub fn print<const N: usize>(out: &mut impl Write, header: [&str; N], rows: &[[String; N]]) -> io::Result<()> {
    let header = header.map(String::from);
    let lines = || [&header].into_iter().chain(rows);
    let widths: [usize; N] = std::array::from_fn(|at| lines().map(|row| row[at].chars().count()).max().unwrap_or(0));
    lines().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())
    })
}
