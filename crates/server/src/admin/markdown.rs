//! `POST /admin/markdown`: parses a reply's CommonMark for the chat page, which makes elements of the events.
//!
//! No HTML is ever made: what the text has of it comes back as text. The events are a flat list, so that no depth of
//! nesting can overflow a stack.

use std::ops::Range;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::admission::PermitKind;
use crate::call::Admin;
use crate::error::ApiError;
use crate::support::blocking;

const MAX_TEXT: usize = 512 << 10;

/// What parsing takes for a byte of text that is all markup.
const PARSING_BYTES: usize = 256;

const EXTENSIONS: Options =
    Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH).union(Options::ENABLE_TASKLISTS);

#[derive(Deserialize, ToSchema)]
pub struct MarkdownBody {
    /// CommonMark with GitHub's tables, strikethrough and task lists, of up to 512 KiB.
    text: String,
}

#[derive(Serialize)]
struct Document {
    blocks: Vec<Block>,
}

/// A block at the top level.
#[derive(Serialize)]
struct Block {
    /// Where it starts, from 0. The page parses a growing reply from there on.
    line: usize,
    events: Vec<Part>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Part {
    /// An element's name, with its level, language, first number, alignments or address.
    Open(&'static str, String),
    Text(String),
    Close,
}

pub async fn parse(Admin(call): Admin, body: Body) -> Result<Response, ApiError> {
    let MarkdownBody { text } = call.read(body, Ok).await?;
    if text.len() > MAX_TEXT {
        return Err(ApiError::invalid("text", "must be at most 512 KiB"));
    }
    let admission = &call.state.admission;
    let work = admission.empty(PermitKind::Work);
    work.resize((text.len() * PARSING_BYTES).min(admission.largest(PermitKind::Work))).await?;
    blocking(move || {
        let _work = work;
        Json(Document { blocks: blocks(&text) }).into_response()
    })
    .await
}

fn blocks(text: &str) -> Vec<Block> {
    let (mut blocks, mut events) = (Vec::new(), Vec::new());
    let (mut depth, mut line, mut counted) = (0, 0, 0);
    for (event, range) in Parser::new_ext(text, EXTENSIONS).into_offset_iter() {
        if depth == 0 && range.start > counted {
            line += text[counted..range.start].matches('\n').count();
            counted = range.start;
        }
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            _ => {}
        }
        add(&mut events, event, text, range);
        if depth == 0 {
            blocks.push(Block { line, events: std::mem::take(&mut events) });
        }
    }
    blocks
}

/// `range` is where `source` has the event.
fn add(events: &mut Vec<Part>, event: Event, source: &str, range: Range<usize>) {
    match event {
        Event::Start(tag) => events.push(open(tag)),
        Event::End(_) => events.push(Part::Close),
        Event::Rule => events.extend([Part::Open("hr", String::new()), Part::Close]),
        Event::Code(code) => events.extend([Part::Open("code", String::new()), Part::Text(code.into()), Part::Close]),
        Event::TaskListMarker(is_done) => add_text(events, if is_done { "☑ " } else { "☐ " }),
        Event::SoftBreak | Event::HardBreak => {
            add_text(events, "\n");
            // Models write code without a fence too, so a plain paragraph keeps the indentation of its lines.
            if let [Part::Open("p", _), ..] = events[..] {
                let rest = &source[range.end..];
                add_text(events, &rest[..rest.len() - rest.trim_start_matches([' ', '\t']).len()]);
            }
        }
        Event::Text(text)
        | Event::Html(text)
        | Event::InlineHtml(text)
        | Event::InlineMath(text)
        | Event::DisplayMath(text)
        | Event::FootnoteReference(text) => add_text(events, &text),
    }
}

/// The parser cuts text at every mark, and the page looks for bare addresses in whole runs.
fn add_text(events: &mut Vec<Part>, text: &str) {
    match events.last_mut() {
        Some(Part::Text(run)) => run.push_str(text),
        _ => events.push(Part::Text(text.into())),
    }
}

fn open(tag: Tag) -> Part {
    let plain = |name| Part::Open(name, String::new());
    match tag {
        Tag::Paragraph => plain("p"),
        Tag::HtmlBlock => plain("html"),
        Tag::Heading { level, .. } => Part::Open("heading", (level as u8).to_string()),
        Tag::BlockQuote(_) => plain("blockquote"),
        Tag::CodeBlock(CodeBlockKind::Indented) => plain("pre"),
        Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
            Part::Open("pre", info.split_whitespace().next().unwrap_or_default().into())
        }
        Tag::List(None) => plain("ul"),
        Tag::List(Some(first)) => Part::Open("ol", first.to_string()),
        Tag::Item => plain("li"),
        Tag::Table(columns) => Part::Open("table", columns.into_iter().map(side).collect::<Vec<_>>().join(",")),
        Tag::TableHead | Tag::TableRow => plain("tr"),
        Tag::TableCell => plain("td"),
        Tag::Emphasis => plain("em"),
        Tag::Strong => plain("strong"),
        Tag::Strikethrough => plain("s"),
        Tag::Link { link_type: LinkType::Email, dest_url, .. } => Part::Open("a", format!("mailto:{dest_url}")),
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => Part::Open("a", dest_url.into()),
        // The others are of extensions that are off.
        _ => plain("span"),
    }
}

fn side(alignment: Alignment) -> &'static str {
    match alignment {
        Alignment::None | Alignment::Left => "",
        Alignment::Center => "center",
        Alignment::Right => "right",
    }
}
