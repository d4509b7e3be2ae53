//! Every relative link in the manual leads to a file, and every anchor to a heading.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use tracyd_test_support::checkout;

/// The lines of a page that are outside fenced code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    let mut is_in_code = false;
    page.lines().filter(move |line| {
        let is_fence = line.trim_start().starts_with("```");
        is_in_code ^= is_fence;
        !is_in_code && !is_fence
    })
}

/// The targets of a page's inline links, link definitions and HTML attributes.
fn targets(page: &str) -> Vec<String> {
    let text = Vec::from_iter(prose(page)).join("\n");
    let text = String::from_iter(text.split('`').step_by(2));
    let starts = ["](", "href=\"", "src=\""].into_iter();
    let inline = starts.flat_map(|start| text.split(start).skip(1));
    let defined = text.lines().filter_map(|line| {
        let (label, target) = line.strip_prefix('[')?.split_once("]: ")?;
        (!label.contains([']', '^'])).then_some(target)
    });
    let target = |rest: &str| rest.split([')', '"', ' ', '\n']).next().map(String::from);
    inline.chain(defined).filter_map(target).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let title = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#');
        Some(title.strip_prefix(' ')?.trim().to_lowercase())
    };
    let mut uses = HashMap::new();
    let anchor = |title: String| {
        let mut anchor = title.replace(' ', "-");
        anchor.retain(|it| it.is_alphanumeric() || matches!(it, '-' | '_'));
        match *uses
            .entry(anchor.clone())
            .and_modify(|it| *it += 1)
            .or_insert(0)
        {
            0 => anchor,
            repeat => format!("{anchor}-{repeat}"),
        }
    };
    prose(page).filter_map(title).map(anchor).collect()
}

fn broken_links(page: &Path) -> Vec<String> {
    let resolves = |target: &str| {
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        let file = match file {
            "" => page.to_owned(),
            _ => page.parent().unwrap().join(file),
        };
        let has_anchor = |text: String| anchors(&text).iter().any(|it| it == anchor);
        file.exists() && (anchor.is_empty() || fs::read_to_string(file).is_ok_and(has_anchor))
    };
    let mut targets = targets(&fs::read_to_string(page).unwrap());
    targets.retain(|it| !it.contains("://") && !it.starts_with("mailto:") && !resolves(it));
    targets
}

fn pages_below(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(pages_below(&path));
        } else if path.extension().is_some_and(|it| it == "md") {
            pages.push(path);
        }
    }
    pages
}

#[test]
fn every_relative_link_and_anchor_in_the_manual_resolves() {
    let mut pages = pages_below(&checkout().join("docs"));
    assert!(!pages.is_empty());
    pages.extend(["README.md", "CHANGELOG.md"].map(|it| checkout().join(it)));
    pages.extend(Some(checkout().join("CONTRIBUTING.md")).filter(|it| it.exists()));
    let broken = pages.iter().map(|page| (page, broken_links(page)));
    let broken = Vec::from_iter(broken.filter(|(_, links)| !links.is_empty()));
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let directory = tempfile::tempdir().unwrap();
    let page = directory.path().join("page.md");
    let text = "# The `run` command, twice
## The `run` command, twice
[good](page.md#the-run-command-twice), [good](#the-run-command-twice-1), [file](gone.md)
[heading](#a-comment), [outside](https://example.org/gone), `[code](gone)`, <img src=\"gone.png\">
```sh
# a comment
[code](gone)
```
[defined]: page.md#gone
";
    fs::write(&page, text).unwrap();
    let expected = ["gone.md", "#a-comment", "gone.png", "page.md#gone"];
    assert_eq!(broken_links(&page), expected);
}
