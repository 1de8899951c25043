//! Lays out rows as aligned columns.

use agentvm_sys::errors::printable;
use clap::ValueEnum;

const MIN_WIDTH: usize = 12;
const GAP: usize = 3;

/// The values of `--format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// Lays out rows as runc does, with no final newline.
pub fn render<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<[String; N]> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count() + GAP).fold(MIN_WIDTH, usize::max)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let padded: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        padded.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_fit_their_widest_cell_and_hold_only_text() {
        let table = render(["ID", "NOTE"], [["a-rather-long-id".into(), "x\ny".into()]]);
        assert_eq!(table, "ID                 NOTE\na-rather-long-id   x\\ny");
    }
}
