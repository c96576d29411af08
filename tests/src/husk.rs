//! The `husk` command, typed into a shell as a user would.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::{
    Process, Stream, TempDir, Value, fixture, program, scratch, test_guest, wait_for, wait_until,
};

/// A temporary folder in which a test runs `husk` command lines. It has a runtime folder and a
/// scratch folder of its own, so it sees no other test's VMs.
///
/// Command lines can use `$GUEST`, the bare-metal guest, and `$FIXTURES`.
pub struct Husk {
    folder: TempDir,
    /// It is outside `folder`, whose contents tests compare.
    cache: TempDir,
}

/// The exit status and the output of a command line that has ended.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Husk {
    #[expect(
        clippy::new_without_default,
        reason = "it creates something on the host"
    )]
    pub fn new() -> Self {
        let husk = Self {
            folder: scratch(),
            cache: scratch(),
        };
        fs::create_dir(husk.path("scratch")).unwrap();
        husk
    }

    /// As [`Self::new`], with these fixtures linked under `$FIXTURES`. A missing one panics.
    pub fn with(fixtures: &[&str]) -> Self {
        let husk = Self::new();
        fs::create_dir(husk.path("fixtures")).unwrap();
        husk.link_fixtures(fixtures);
        husk
    }

    /// Adds to the fixtures of [`Self::with`]. `helpers` is also put on the `PATH`.
    pub fn link_fixtures(&self, fixtures: &[&str]) {
        for name in fixtures {
            std::os::unix::fs::symlink(fixture(name), self.path("fixtures").join(name)).unwrap();
        }
    }

    /// As [`Self::with`], and `husk` is a copy in a tree like the tarball's, so that it finds the
    /// default kernel, passt and virtiofsd as an installed one does.
    pub fn installed(fixtures: &[&str]) -> Self {
        let husk = Self::with(&[&["helpers", "small-kernel"], fixtures].concat());
        husk.run(
            "mkdir -p usr/bin usr/libexec usr/share; built=$(dirname $(command -v husk))
             cp $built/husk usr/bin; ln -s $built/husk-* usr/bin
             ln -s $FIXTURES/helpers usr/libexec/husk; ln -s $FIXTURES/small-kernel usr/share/husk",
        );
        husk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A shell that runs `line` in the working folder.
    pub fn command(&self, line: &str) -> Command {
        let programs = program("husk").with_file_name("");
        let folders = [
            self.path("usr/bin"),
            programs,
            self.path("fixtures/helpers"),
        ];
        let rest = std::env::var_os("PATH").unwrap();
        let path = std::env::join_paths(folders.into_iter().chain(std::env::split_paths(&rest)));
        let mut command = Command::new("sh");
        command
            .args(["-ec", &format!("cd \"$WORK\"\n{line}")])
            .env("WORK", self.folder.path())
            .env("PATH", path.unwrap())
            .env("GUEST", test_guest())
            .env("FIXTURES", self.path("fixtures"))
            .env("HUSK_RUNTIME_DIR", self.path("run"))
            .env("HUSK_SCRATCH_DIR", self.path("scratch"))
            .env("HUSK_IMAGE_DIR", self.path("images"))
            .env("XDG_CACHE_HOME", self.cache.path())
            .env("DOCKER_CONFIG", self.path("docker"))
            .env_remove("KUBERNETES_SERVICE_HOST");
        command
    }

    /// Starts one command. The shell is replaced by it, so signals reach the command.
    pub fn spawn(&self, line: &str) -> Process {
        Process::spawn(&mut self.command(&format!("exec {line}")))
    }

    /// Runs a line to its end, whether it succeeds or not.
    #[track_caller]
    pub fn try_run(&self, line: &str) -> CommandOutput {
        let mut process = Process::spawn(&mut self.command(line));
        process.stdin = None;
        let code = process.exit_code();
        CommandOutput {
            code,
            stdout: process.stdout.finish(),
            stderr: process.stderr.finish(),
        }
    }

    /// Runs a line that must succeed, and returns its output without the final newline.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.try_run(line);
        assert!(output.code == 0, "{line}\n{output:#?}");
        output.stdout.trim_end().into()
    }

    /// Runs a line that must succeed, and parses its output.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line)).unwrap()
    }

    /// Asserts that a line exits with `code`, and that its standard error contains `words`.
    #[track_caller]
    pub fn assert_exits(&self, line: &str, code: i32, words: &str) {
        let output = self.try_run(line);
        let is_expected = output.code == code && output.stderr.contains(words);
        assert!(
            is_expected,
            "{line}\nexpected status {code} and {words:?}, not {output:#?}"
        );
    }

    /// Asserts that the runtime folder and the scratch folder are empty.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        // A VM counts as gone once its lock is, a moment before its empty folder goes.
        assert_eq!(
            self.run("find run -mindepth 2; find scratch -mindepth 1"),
            ""
        );
        wait_until("an empty runtime folder", || {
            self.run("ls -A run").is_empty()
        });
    }

    /// A guest prints a moment before its VMM reports that it runs.
    pub fn await_running(&self, name: &str) {
        let seconds = crate::wait_timeout().as_secs();
        self.run(&format!(
            "husk probe --name {name} --running --wait {seconds}"
        ));
    }
}

impl Drop for Husk {
    /// A detached VM is no child of the test, and would outlive one that fails.
    fn drop(&mut self) {
        if self.path("run/.records-1").exists() {
            let _ = self.command("husk rm --all --force").status();
        }
    }
}

/// A command line on a terminal of its own. It is killed when dropped.
pub struct Terminal {
    child: Child,
    master: File,
    original_settings: String,
    pub screen: Stream,
}

impl Terminal {
    pub fn open(husk: &Husk, line: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let original_settings = settings(&master);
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
            original_settings,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Types `keys` on the terminal.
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

    /// Whether the terminal's settings are those that it started with.
    pub fn is_restored(&self) -> bool {
        settings(&self.master) == self.original_settings
    }

    /// Waits for the command, and asserts that it has put the terminal back.
    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        assert!(self.is_restored(), "the terminal was not restored");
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
