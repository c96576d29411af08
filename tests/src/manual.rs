//! Types the examples of a page of the manual into a shell, and compares what they print.
//!
//! A code block with `title="NAME"` is saved as that file. In a `console` block, a line that starts
//! with `$ ` is a command that must succeed, and the lines after it must be among its output, in
//! that order. Other blocks need what a test lacks, such as a cluster, and are not run.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use crate::{Husk, REPOSITORY};

/// The images that the manual pulls. The tests have no registry to ask, so a fixture with busybox,
/// make and a C compiler stands in for each.
const IMAGES: [&str; 2] = ["gcc:14", "busybox"];
const STAND_IN: &str = "oci-archive:$FIXTURES/registry/debian.tar";
/// Follows the output of each command, with its exit status.
const END_MARK: &str = "--- exit status ";

/// Follows `page` from top to bottom, in the new folder `home`, after running `preparation` there.
pub fn follow_page(husk: &Husk, page: &str, preparation: &str) {
    let text = fs::read_to_string(format!("{REPOSITORY}/{page}")).unwrap();
    let mut shell = Shell::start(husk);
    shell.run(&format!("mkdir home; cd home\n{preparation}"));
    let mut count = 0;
    for block in text.split("\n```").skip(1).step_by(2) {
        let (info, body) = block.split_once('\n').unwrap();
        if let Some((_, name)) = info.split_once(" title=") {
            let path = husk.path("home").join(name.trim_matches('"'));
            fs::write(path, format!("{body}\n")).unwrap();
        } else if info == "console" {
            for example in format!("\n{body}").split("\n$ ").skip(1) {
                check_example(&mut shell, example);
                count += 1;
            }
        }
    }
    assert!(count > 0, "{page} has no commands");
}

fn check_example(shell: &mut Shell, example: &str) {
    let example = example.replace("\\\n", "");
    let mut lines = example.lines();
    let mut command = lines.next().unwrap().to_owned();
    for image in IMAGES {
        command = command.replace(&format!("--image {image}"), &format!("--image {STAND_IN}"));
    }
    let output = shell.run(&command);
    let mut printed = output.lines();
    for shown in lines {
        assert!(
            printed.any(|line| is_alike(shown, line)),
            "the manual shows {shown:?}, but `{command}` printed:\n{output}"
        );
    }
}

/// Times and process ids change, and columns with them, so spacing and numbers may differ, unless
/// the line is only a number. `...` stands for the rest of a line.
fn is_alike(shown: &str, printed: &str) -> bool {
    let words = |line: &str| -> String {
        let has_digit = |word: &str| word.contains(|c: char| c.is_ascii_digit());
        let shape = |word: &str| match word.starts_with(char::is_alphabetic) || !has_digit(word) {
            true => format!(" {word}"),
            false => String::new(),
        };
        line.split_whitespace().map(shape).collect()
    };
    match shown.strip_suffix("...") {
        _ if shown.parse::<u64>().is_ok() => shown == printed,
        Some(start) => words(printed).starts_with(&words(start)),
        None => words(printed) == words(shown),
    }
}

/// One shell for a whole page. It is the first process of a PID namespace, so all that it has
/// started ends with it, and its only network is a loopback of its own.
struct Shell {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    fn start(husk: &Husk) -> Self {
        let mut child = husk
            .command("exec unshare --net --pid --mount-proc --kill-child bash 2>&1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut shell = Self { child, output };
        shell.run("ip link set lo up; export no_proxy='*'; set -o pipefail");
        shell
    }

    /// Gives the output and the error output together, as a terminal shows them. It has no
    /// deadline, because the manual's own are longer than the harness's.
    #[track_caller]
    fn run(&mut self, command: &str) -> String {
        eprintln!("$ {command}");
        let input = self.child.stdin.as_mut().unwrap();
        writeln!(input, "{{ {command}\n}} </dev/null; echo \"{END_MARK}$?\"").unwrap();
        let mut bytes = Vec::new();
        while self.output.read_until(b'\n', &mut bytes).unwrap() > 0 {
            if let Some((output, status)) = String::from_utf8_lossy(&bytes).split_once(END_MARK) {
                eprint!("{output}");
                assert_eq!(status, "0\n", "`{command}` failed");
                return output.into();
            }
        }
        panic!("the shell ended: {}", String::from_utf8_lossy(&bytes));
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // This closes its input, and returns when the last process of the namespace has gone.
        let _ = self.child.wait();
    }
}

#[test]
fn a_line_is_alike_if_only_its_numbers_and_spacing_differ() {
    assert!(is_alike("web  running  2s  47", "web running 1m 3s 4711"));
    assert!(is_alike("saved web in ...", "saved web in /tmp/a"));
    assert!(!is_alike("web running 2s", "web paused 2s"));
    assert!(!is_alike("disk0", "disk1"));
    assert!(!is_alike("3", "125"));
}
