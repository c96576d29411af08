//! The manual: the guides that boot no Linux, and the links and flags of every page.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use husk_tests::*;

#[test]
fn the_guides_that_need_no_guest_work() {
    let guides = ["cluster", "from-kubevirt", "troubleshooting"];
    for page in guides.map(|it| format!("docs/guides/{it}.md")) {
        follow_page(&Husk::new(), &page, "");
    }
    follow_page(&Husk::new(), "docs/limits.md", "");
}

/// The path and the text of each page.
fn pages() -> Vec<(PathBuf, String)> {
    let paths = shell(&format!("find '{REPOSITORY}/docs' -name '*.md'"));
    let readme = format!("{REPOSITORY}/README.md");
    let read = |path: &str| (path.into(), fs::read_to_string(path).unwrap());
    paths.lines().chain([&*readme]).map(read).collect()
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let anchor_of = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).replace(' ', "-");
        (words.to_lowercase()).replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    let text = fs::read_to_string(page).unwrap();
    let mut headings = text.lines().filter(|line| line.starts_with('#'));
    headings.any(|heading| anchor_of(heading) == anchor)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for (page, text) in pages() {
        let links = text.split("](").skip(1);
        for link in links.filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                _ if file.starts_with("https:") => continue,
                _ => page.with_file_name(file),
            };
            if !target.exists() || !anchor.is_empty() && !has_heading(&target, anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// This covers the command lines that no test can run, such as those for a cluster.
#[test]
fn every_flag_that_follows_a_husk_command_is_one_of_its_own() {
    let husk = Husk::new();
    let commands = husk.run(r"husk --help | sed -n '/^Commands/,/^$/s/^  \([a-z-]*\).*/\1/p'");
    // The help of `husk images` leaves out the flags of its own commands.
    let commands = (commands.lines()).filter(|name| !["help", "images"].contains(name));
    let helps =
        BTreeMap::from_iter(commands.map(|it| (it, husk.run(&format!("husk {it} --help")))));
    let (mut checked, mut unknown) = (0, Vec::new());
    for (page, text) in pages() {
        for rest in text.replace("\\\n", "").split("husk ").skip(1) {
            let line = rest.split(['\n', '`', '|', '#', '&', ';']).next().unwrap();
            let mut words = line.split(' ').take_while(|word| *word != "--");
            let Some(help) = words.next().and_then(|command| helps.get(command)) else {
                continue;
            };
            for flag in words.filter(|word| word.starts_with("--")) {
                checked += 1;
                if !help.split_whitespace().any(|word| word == flag) {
                    unknown.push(format!("{}: {flag} in husk {line}", page.display()));
                }
            }
        }
    }
    assert!(
        checked > 100 && unknown.is_empty(),
        "{checked}: {unknown:#?}"
    );
}
