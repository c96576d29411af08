//! The `husk` command, typed into a shell as a user would.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::{Process, Stream, TempDir, Value, fixture, program, scratch, test_guest, wait_for};

/// A working folder, with a runtime folder and a scratch folder of its own inside.
///
/// Command lines can use `$GUEST`, the bare-metal guest, and `$FIXTURES`.
pub struct Husk {
    folder: TempDir,
}

/// How a command line ended.
#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Husk {
    #[expect(clippy::new_without_default, reason = "it is not a plain value")]
    pub fn new() -> Self {
        let husk = Self { folder: scratch() };
        fs::create_dir(husk.path("scratch")).unwrap();
        husk
    }

    /// As [`Self::new`], once it has checked that these fixtures are there.
    pub fn with(fixtures: &[&str]) -> Self {
        let husk = Self::new();
        fs::create_dir(husk.path("fixtures")).unwrap();
        for name in fixtures {
            std::os::unix::fs::symlink(fixture(name), husk.path("fixtures").join(name)).unwrap();
        }
        husk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A shell that runs `line` in the working folder.
    pub fn command(&self, line: &str) -> Command {
        let programs = program("husk").with_file_name("");
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("sh");
        command
            .args(["-ec", &format!("cd \"$WORK\"\n{line}")])
            .env("WORK", self.folder.path())
            .env("PATH", path)
            .env("GUEST", test_guest())
            .env("FIXTURES", self.path("fixtures"))
            .env("HUSK_RUNTIME_DIR", self.path("run"))
            .env("HUSK_SCRATCH_DIR", self.path("scratch"))
            .env_remove("KUBERNETES_SERVICE_HOST");
        command
    }

    /// Starts one command, as the process itself.
    pub fn spawn(&self, line: &str) -> Process {
        Process::spawn(&mut self.command(&format!("exec {line}")))
    }

    #[track_caller]
    pub fn attempt(&self, line: &str) -> Outcome {
        let mut process = Process::spawn(&mut self.command(line));
        process.stdin = None;
        let code = process.exit_code();
        Outcome {
            code,
            stdout: process.stdout.finish(),
            stderr: process.stderr.finish(),
        }
    }

    /// Runs a line that must succeed, and returns its output without the final newline.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let outcome = self.attempt(line);
        assert!(outcome.code == 0, "{line}\n{outcome:#?}");
        outcome.stdout.trim_end().into()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line)).unwrap()
    }

    /// Asserts that a line exits with `code`, and says `words` on standard error.
    #[track_caller]
    pub fn says(&self, line: &str, code: i32, words: &str) {
        let outcome = self.attempt(line);
        let is_right = outcome.code == code && outcome.stderr.contains(words);
        assert!(
            is_right,
            "{line}\nexpected status {code} and {words:?}, not {outcome:#?}"
        );
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        assert_eq!(self.run("find run scratch -mindepth 1"), "");
    }
}

/// A command line on a terminal of its own. It is killed when dropped.
pub struct Terminal {
    child: Child,
    master: File,
    first_settings: String,
    pub screen: Stream,
}

impl Terminal {
    pub fn open(husk: &Husk, line: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let first_settings = settings(&master);
        let peer = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command =
            husk.command(&format!("stty rows 30 cols 100; exec setsid --ctty {line}"));
        let child = command
            .stdin(peer())
            .stdout(peer())
            .stderr(peer())
            .spawn()
            .unwrap();
        Self {
            child,
            screen: Stream::new(master.try_clone().unwrap()),
            master,
            first_settings,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(
            &self.master,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )
        .unwrap();
    }

    pub fn is_as_it_was(&self) -> bool {
        settings(&self.master) == self.first_settings
    }

    /// Waits for the command, and asserts that it has put the terminal back.
    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        assert!(self.is_as_it_was(), "the terminal was not restored");
        status.code()
    }
}

fn settings(terminal: &File) -> String {
    format!("{:?}", tcgetattr(terminal).unwrap())
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
