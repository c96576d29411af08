//! Runs the self-test's VMs with the commands that a user would type.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use client::{Client, agent_route};
use runner::registry::API_SOCKET;
use runner::text::sanitize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

/// No file that the self-test reads is longer, but a device may have no end.
const MAX_FILE_LEN: u64 = 1 << 20;
const SHOWN_LOG_LINES: usize = 15;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A temporary folder with a runtime folder of its own, so that the user's VMs are never touched.
pub struct Lab {
    /// The names and the `husk run` processes of the VMs, which are killed when this is dropped.
    vms: Vec<(&'static str, Child)>,
    folder: TempDir,
    pub timeout: Duration,
    is_interrupted: Arc<AtomicBool>,
}

impl Lab {
    pub fn new(timeout: Duration) -> Result<Self> {
        let is_interrupted = Arc::<AtomicBool>::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let folder = TempDir::with_prefix("husk-self-test-");
        Ok(Self {
            vms: Vec::new(),
            folder: folder.context("cannot make a folder for the self-test")?,
            timeout,
            is_interrupted,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The VMs so far, in the order of their starts.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.vms.iter().map(|(name, _)| *name)
    }

    /// Runs `husk` with these space-separated words, and gives its output.
    pub fn husk(&self, words: &str) -> Result<String> {
        let output = self.command(words)?.output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "husk {words}: {}", errors.trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    /// Starts a VM, and does not wait for it.
    pub fn spawn(&mut self, name: &'static str, flags: &str) -> Result<()> {
        let log = File::create(self.path(&format!("{name}.log")))?;
        let mut command = self.command(&format!("run --name {name} {flags}"))?;
        let child = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        self.vms.push((name, child));
        Ok(())
    }

    /// Starts a VM, and waits for its agent.
    pub fn start(&mut self, name: &'static str, flags: &str) -> Result<()> {
        self.spawn(name, flags)?;
        self.wait_for(name, |lab| lab.read(name, "/proc/version").map(drop))
    }

    /// Repeats `attempt` until it succeeds, or the VM `name` has ended.
    pub fn wait_for(&mut self, name: &str, attempt: impl Fn(&Self) -> Result<()>) -> Result<()> {
        let start = Instant::now();
        loop {
            // Asked first, because what is waited for may be the last thing that the VM does.
            let ended = self.exit_status(name)?;
            let Err(error) = attempt(self) else {
                return Ok(());
            };
            self.ensure_not_interrupted()?;
            if let Some(status) = ended {
                bail!("`husk run` has ended ({status})");
            }
            if start.elapsed() > self.timeout {
                let waited = humantime::format_duration(self.timeout);
                return Err(error.context(format!("after {waited}")));
            }
            thread::sleep(POLL_INTERVAL.max(start.elapsed() / 8));
        }
    }

    fn exit_status(&mut self, name: &str) -> Result<Option<ExitStatus>> {
        let (_, child) = (self.vms.iter_mut().find(|vm| vm.0 == name))
            .with_context(|| format!("the VM {name} was not started"))?;
        Ok(child.try_wait()?)
    }

    pub fn ensure_not_interrupted(&self) -> Result<()> {
        let is_interrupted = self.is_interrupted.load(Ordering::Relaxed);
        ensure!(!is_interrupted, "the self-test was interrupted");
        Ok(())
    }

    /// Reads a file in the guest. Its root has no programs, so its files are all there is to ask.
    pub fn read(&self, name: &str, path: &str) -> Result<Vec<u8>> {
        self.read_up_to(name, path, MAX_FILE_LEN)
    }

    pub fn read_up_to(&self, name: &str, path: &str, len: u64) -> Result<Vec<u8>> {
        let route = agent_route("/files", self.timeout, &[("path", path)]);
        let (response, mut bytes) = (self.api(name).request("GET", &route).call()?, Vec::new());
        response.body().take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn read_text(&self, name: &str, path: &str) -> Result<String> {
        let bytes = self.read(name, path)?;
        Ok(String::from_utf8_lossy(&bytes).trim().into())
    }

    pub fn write(&self, name: &str, path: &str, bytes: &[u8]) -> Result<()> {
        let route = agent_route("/files", self.timeout, &[("path", path)]);
        self.api(name).request("PUT", &route).upload(bytes)?;
        Ok(())
    }

    /// The console of a VM, and Husk's messages about it.
    pub fn log(&self, name: &str) -> String {
        let bytes = fs::read(self.path(&format!("{name}.log"))).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The last lines of [`Self::log`], made safe to show.
    pub fn end_of_log(&self, name: &str) -> String {
        let log = self.log(name);
        let lines = Vec::from_iter(log.lines().map(|line| format!("\n| {}", sanitize(line))));
        lines[lines.len().saturating_sub(SHOWN_LOG_LINES)..].concat()
    }

    fn api(&self, name: &str) -> Client {
        Client::new(self.path("run").join(name).join(API_SOCKET)).with_timeout(self.timeout)
    }

    fn command(&self, words: &str) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command
            .args(words.split_whitespace())
            .current_dir(&self.folder)
            .env("HUSK_RUNTIME_DIR", self.path("run"))
            .env_remove("HUSK_NAME")
            .env_remove("HUSK_API_SOCK")
            .stdin(Stdio::null());
        Ok(command)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for (_, child) in &mut self.vms {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
