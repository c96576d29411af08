//! Follows a `husk run` whose bare-metal guest runs `journal` on two disks.

use husk_tests::*;

use crate::saving::{api_of, vmm_of};

/// One number for each of the guest's two disks.
pub type PerDisk = [u64; 2];

/// In this many rounds the guest has checked every block.
pub const FULL_CHECK: usize = 17;

/// One `husk run`, and what its guest has printed.
pub struct Guest {
    pub name: &'static str,
    pub run: Process,
    pub vmm: ProcessStatus,
    pub api: Api,
    /// The newest entries that it has said are flushed. It must never go back behind these.
    pub entries: PerDisk,
    /// The sizes of the disks at the latest boot.
    pub sectors: PerDisk,
    pub boots: usize,
    rounds: usize,
    /// How much of the output has been parsed.
    parsed: usize,
}

impl Guest {
    /// Starts `line`, and waits until its VMM has a guest, or waits for one.
    pub fn start(husk: &Husk, name: &'static str, line: &str, entries: PerDisk) -> Self {
        let (mut run, api) = (
            husk.spawn(&format!("{line} --name {name}")),
            api_of(husk, name),
        );
        if line.contains("--incoming") {
            run.stderr.expect("is waiting");
        } else {
            run.stdout.expect("journal: ");
            husk.await_running(name);
        }
        Self {
            name,
            run,
            vmm: vmm_of(husk, name),
            api,
            entries,
            sectors: [0; 2],
            boots: 0,
            rounds: 0,
            parsed: 0,
        }
    }

    /// Reads the new output. It fails if the guest has found a fault, or has gone back in time.
    pub fn follow(&mut self) {
        let text = self.run.stdout.text();
        let end = text.rfind('\n').map_or(0, |at| at + 1);
        // A reset or a migration can cut a line in two, and then neither half parses.
        let numbers = |line: &str, prefix: &str| -> Option<PerDisk> {
            serde_json::from_str(line.strip_prefix(prefix)?).ok()
        };
        for line in text[self.parsed..end].lines() {
            let is_fault = line.contains("panicked") || line.contains("failed");
            assert!(!is_fault, "{}", &text[text.find(line).unwrap()..]);
            if let Some(sectors) = numbers(line, "sectors: ") {
                (self.sectors, self.boots) = (sectors, self.boots + 1);
            } else if let Some(entries) = numbers(line, "journal: ") {
                let before = std::mem::replace(&mut self.entries, entries);
                let has_advanced = entries[0] > before[0] && entries[1] > before[1];
                assert!(
                    has_advanced,
                    "the guest went from {before:?} to {entries:?}"
                );
                self.rounds += 1;
            }
        }
        self.parsed = end;
    }

    /// Waits for `count` more rounds.
    pub fn await_rounds(&mut self, count: usize) {
        self.follow();
        let wanted = self.rounds + count;
        wait_until("the guest's rounds", || {
            self.follow();
            assert!(!self.has_ended(), "{} has ended", self.name);
            self.rounds >= wanted
        });
    }

    pub fn has_ended(&mut self) -> bool {
        self.run.status().is_some()
    }

    /// Waits until both processes have gone, and reads the last of the output.
    pub fn await_end(&mut self) {
        self.run.wait();
        wait_until("the VMM to end", || !self.vmm.is_alive());
        self.run.stdout.finish();
        self.follow();
        let errors = self.run.stderr.finish();
        assert!(!errors.contains("a bug in the VMM"), "{errors}");
    }

    /// A `GET`, from a VMM that may end at any moment.
    pub fn try_get(&self, path: &str) -> Option<Value> {
        client::Client::new(&self.api.socket).get(path).ok()
    }
}
