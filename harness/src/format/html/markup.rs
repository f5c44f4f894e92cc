//! Pieces of HTML. A `title` is text, and a `body` is markup. There is no piece for an empty body.

use quick_xml::escape::escape;

use crate::text::printable;

/// `content` as text, in an element or an attribute.
pub(super) fn text(content: &str) -> String {
    escape(printable(content)).into_owned()
}

pub(super) fn section(level: u8, title: &str, body: &str) -> String {
    if body.is_empty() {
        return String::new();
    }
    format!("<section><h{level}>{}</h{level}>\n{body}</section>\n", text(title))
}

pub(super) fn fold(title: &str, body: &str) -> String {
    if body.is_empty() {
        return String::new();
    }
    format!("<details class=fold><summary>{}</summary>\n{body}</details>\n", text(title))
}

pub(super) fn list((title, items): &(String, Vec<String>)) -> String {
    let items: String = items.iter().map(|item| format!("<li data-filter>{}</li>\n", text(item))).collect();
    if items.is_empty() { items } else { section(4, title, &format!("<ul>{items}</ul>")) }
}
