//! Plain text for people: columns, plurals, and users' words made harmless.

/// One very long cell pushes its own row out of line, and does not widen every other.
const MAX_WIDTH: usize = 72;

/// The rows with their columns lined up. Control characters become spaces, as cells may hold text from users' files.
pub fn columns<T: AsRef<str>, const N: usize>(rows: &[[T; N]]) -> String {
    let widest = |column: usize| rows.iter().map(|row| row[column].as_ref().chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).min(MAX_WIDTH));
    let line = |row: &[T; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{:width$}  ", cell.as_ref()));
        cells.collect::<String>().trim_end().replace(char::is_control, " ") + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `text` without what would steer a terminal or is illegal in XML. Line feeds stay.
pub fn printable(text: &str) -> String {
    let illegal =
        |c: char| (c.is_control() && c != '\n') || matches!(c, '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}');
    text.replace(illegal, " ")
}

pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', " ")
}
