//! `husk doctor --self-test`: boots Linux, and tries each thing that depends on the host.

use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runner::firmware::Ovmf;
use runner::locate;
use runner::text::sanitize;

use super::finding::{Diagnosis, ok, problem, warning};
use super::lab::Lab;

const SMALL_VM: &str = "--rootfs root --memory 256M";
const MAIN_VM: &str =
    "--cpus 2 --max-cpus 3 --max-memory 384M --network none --disk disk.raw,write";
const DATA_LEN: usize = 256 << 10;
/// A file in the guest's memory, which a clone and a migration must keep.
const NOTE: &str = "/note";

/// Gives what it has seen to work.
type Step = fn(&mut SelfTest) -> Result<String>;

/// Each step's name, and the package that it needs.
const STEPS: [(&str, Option<&str>, Step); 16] = [
    ("boot", None, SelfTest::boot),
    ("serial", None, SelfTest::serial),
    ("vsock", None, SelfTest::vsock),
    ("disk", None, SelfTest::disk),
    ("entropy", None, SelfTest::entropy),
    ("snapshot", None, SelfTest::snapshot),
    ("migration", None, SelfTest::migration),
    ("add-disk", None, SelfTest::add_disk),
    ("add-vcpu", None, SelfTest::add_vcpu),
    ("add-memory", None, SelfTest::add_memory),
    ("shutdown", None, SelfTest::shutdown),
    ("watchdog", None, SelfTest::watchdog),
    ("network", Some("passt"), SelfTest::network),
    ("share", Some("virtiofsd"), SelfTest::share),
    ("bios", Some("seabios"), SelfTest::bios),
    ("uefi-boot", Some("ovmf"), SelfTest::uefi),
];

/// Reports each step as it ends. A step that fails does not stop the others, unless it is the boot.
pub fn run(
    timeout: Duration,
    mut report: impl FnMut(&'static str, Diagnosis) -> Result<()>,
) -> Result<()> {
    let mut test = SelfTest {
        lab: Lab::new(timeout)?,
        vm: "first",
    };
    for (name, package, step) in STEPS {
        if let Some(package) = package.filter(|it| !is_installed(it)) {
            report(name, warning("not tried", format!("install {package}")))?;
            continue;
        }
        let earlier_vms = test.lab.names().count();
        let (start, outcome) = (Instant::now(), step(&mut test));
        test.lab.ensure_not_interrupted()?;
        match outcome {
            Ok(seen) => report(name, ok(format!("{seen} ({:.1?})", start.elapsed())))?,
            Err(error) => {
                let cause = sanitize(&format!("{error:#}").replace('\n', " "));
                let vm = test.lab.names().nth(earlier_vms).unwrap_or(test.vm);
                let finding = cause + &test.lab.end_of_log(vm);
                let remedy = "if no warning above explains it, report a bug with all this output";
                report(name, problem(finding, remedy))?;
                if name == "boot" {
                    break;
                }
            }
        }
    }
    Ok(())
}

fn is_installed(package: &str) -> bool {
    match package {
        "seabios" => locate::bios().and(locate::video_bios()).is_ok(),
        "ovmf" => Ovmf::find(false).is_ok(),
        helper => !locate::helpers(helper).is_empty(),
    }
}

struct SelfTest {
    lab: Lab,
    /// The VM that the steps work on.
    vm: &'static str,
}

/// Bytes that differ for each seed, and do not repeat from one sector or page to the next.
fn pattern(seed: u8) -> Vec<u8> {
    Vec::from_iter((0..DATA_LEN).map(|index| (index % 251) as u8 ^ seed))
}

/// A disk whose boot sector writes `text` to the serial port, and halts.
fn boot_disk(text: &str) -> Vec<u8> {
    /// SeaBIOS prints the end of its last line at a timer tick, which would land in the text.
    const DISABLE_INTERRUPTS: u8 = 0xfa;
    const MOV_DX_COM1: [u8; 3] = [0xba, 0xf8, 0x03];
    const MOV_AL: u8 = 0xb0;
    const OUT_DX_AL: u8 = 0xee;
    const HALT_FOR_EVER: [u8; 3] = [0xf4, 0xeb, 0xfd];
    const SIGNATURE: [u8; 2] = [0x55, 0xaa];
    let mut disk = vec![DISABLE_INTERRUPTS];
    disk.extend(MOV_DX_COM1);
    disk.extend(text.bytes().flat_map(|byte| [MOV_AL, byte, OUT_DX_AL]));
    disk.extend(HALT_FOR_EVER);
    disk.resize(510, 0);
    disk.extend(SIGNATURE);
    disk.resize(1 << 20, 0);
    disk
}

impl SelfTest {
    fn boot(&mut self) -> Result<String> {
        fs::create_dir(self.lab.path("root"))?;
        fs::write(self.lab.path("disk.raw"), pattern(1))?;
        self.lab.start(self.vm, &format!("{SMALL_VM} {MAIN_VM}"))?;
        self.expect_text("/sys/devices/system/cpu/online", "0-1")?;
        let release = self.lab.read_text(self.vm, "/proc/sys/kernel/osrelease")?;
        Ok(format!("Linux {} runs on 2 vCPUs", sanitize(&release)))
    }

    fn serial(&mut self) -> Result<String> {
        const GREETING: &str = "Hello from the self-test";
        (self.lab).write(self.vm, "/dev/kmsg", format!("<2>{GREETING}\n").as_bytes())?;
        self.expect_on_console(GREETING)?;
        Ok("the kernel's messages reach the console".into())
    }

    fn vsock(&mut self) -> Result<String> {
        self.lab.write(self.vm, NOTE, &pattern(2))?;
        self.expect_pattern(self.vm, NOTE, 2)?;
        Ok("a file went to the guest's agent and back".into())
    }

    fn disk(&mut self) -> Result<String> {
        self.expect_pattern(self.vm, "/dev/vda", 1)?;
        self.lab.write(self.vm, "/dev/vda", &pattern(3))?;
        let image = fs::read(self.lab.path("disk.raw"))?;
        ensure!(image == pattern(3), "the image lacks what the guest wrote");
        Ok("the guest read its disk and wrote it".into())
    }

    fn entropy(&mut self) -> Result<String> {
        let bytes = self.lab.read_up_to(self.vm, "/dev/hwrng", 64)?;
        let (first, second) = bytes.split_at(bytes.len() / 2);
        ensure!(first != second, "the guest's random bytes repeat");
        Ok("the guest drew random bytes".into())
    }

    fn snapshot(&mut self) -> Result<String> {
        self.lab.husk(&format!("snapshot {} saved", self.vm))?;
        self.lab.start("clone", "--from-snapshot saved")?;
        self.expect_memory_and_disk("clone")?;
        self.lab.husk("stop --force clone")?;
        Ok("a clone has the guest's memory and disk".into())
    }

    fn migration(&mut self) -> Result<String> {
        let flags = format!("{SMALL_VM} {MAIN_VM} --incoming unix:migration.sock");
        self.lab.spawn("moved", &flags)?;
        self.lab.wait_for("moved", |lab| {
            ensure!(lab.path("migration.sock").exists(), "no target is waiting");
            Ok(())
        })?;
        self.husk_with_timeout("migrate", "unix:migration.sock")?;
        self.vm = "moved";
        self.expect_memory_and_disk(self.vm)?;
        Ok("the guest moved to another VMM with its memory and disk".into())
    }

    fn add_disk(&mut self) -> Result<String> {
        fs::write(self.lab.path("added.raw"), pattern(4))?;
        let vm = self.vm;
        let id = self.lab.husk(&format!("attach {vm} --disk added.raw"))?;
        (self.lab).wait_for(vm, |lab| lab.read(vm, "/dev/vdb").map(drop))?;
        self.expect_pattern(vm, "/dev/vdb", 4)?;
        self.husk_with_timeout("detach", &id)?;
        Ok("the guest read a new disk, and gave it up again".into())
    }

    fn add_vcpu(&mut self) -> Result<String> {
        self.husk_with_timeout("resize", "--cpus 3")?;
        self.expect_text("/sys/devices/system/cpu/online", "0-2")?;
        Ok("a third vCPU came online".into())
    }

    /// The command itself waits until the guest has taken the memory.
    fn add_memory(&mut self) -> Result<String> {
        self.husk_with_timeout("resize", "--memory 320M")?;
        Ok("the guest took 64 MiB more".into())
    }

    fn shutdown(&mut self) -> Result<String> {
        let (vm, seconds) = (self.vm, self.lab.timeout.as_secs());
        (self.lab).husk(&format!("stop {vm} --grace-period {seconds}"))?;
        let is_clean = self.lab.log(vm).contains("reboot: Power down");
        ensure!(is_clean, "the guest had to be stopped by force");
        Ok("the guest powered off when asked".into())
    }

    fn watchdog(&mut self) -> Result<String> {
        let vm = self.next_vm("watchdog");
        let flags = "--network none --watchdog power-off --append i6300esb.heartbeat=2";
        self.lab.start(vm, &format!("{SMALL_VM} {flags}"))?;
        (self.lab.read(vm, "/sys/class/watchdog/watchdog0/dev"))
            .context("the guest found no watchdog; its kernel needs the driver i6300esb")?;
        // This starts it. On a slow host it may power the guest off before the agent has answered.
        let _ = self.lab.write(vm, "/dev/watchdog", b"\n");
        self.expect_on_console("watchdog has expired")?;
        Ok("the watchdog expired when the guest stopped reloading it".into())
    }

    /// Nothing listens in the guest, so its kernel answers a connection with a reset.
    fn network(&mut self) -> Result<String> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let vm = self.next_vm("network");
        (self.lab).start(vm, &format!("{SMALL_VM} -p {address}:9"))?;
        self.lab.wait_for(vm, |lab| {
            let mut stream = TcpStream::connect(address)?;
            stream.set_read_timeout(Some(Duration::from_secs(1)))?;
            let _ = stream.read(&mut [0]);
            // OutRsts is the last but one of the counters.
            let counters = lab.read_text(vm, "/proc/net/snmp")?;
            let tcp = counters.lines().rfind(|line| line.starts_with("Tcp:"));
            let resets = tcp.and_then(|line| line.rsplit(' ').nth(1));
            let has_answered = resets.is_some_and(|count| count != "0");
            ensure!(has_answered, "the guest has answered no connection");
            Ok(())
        })?;
        Ok("the guest answered on a published port".into())
    }

    fn share(&mut self) -> Result<String> {
        fs::create_dir(self.lab.path("shared"))?;
        fs::write(self.lab.path("shared/in"), pattern(5))?;
        let vm = self.next_vm("share");
        (self.lab).start(vm, &format!("{SMALL_VM} --network none -v shared:/shared"))?;
        (self.lab).wait_for(vm, |lab| lab.read(vm, "/shared/in").map(drop))?;
        self.expect_pattern(vm, "/shared/in", 5)?;
        self.lab.write(vm, "/shared/out", &pattern(6))?;
        let written = fs::read(self.lab.path("shared/out"))?;
        ensure!(written == pattern(6), "the guest's file arrived changed");
        Ok("the guest read and wrote a folder of the host's".into())
    }

    /// The default kernel has no driver for SCSI or the screen, but SeaBIOS has both.
    fn bios(&mut self) -> Result<String> {
        const GREETING: &str = "Hello from the boot sector\n";
        fs::write(self.lab.path("boot.raw"), boot_disk(GREETING))?;
        let vm = self.next_vm("bios");
        (self.lab).spawn(
            vm,
            "--disk boot.raw,bus=scsi --display --memory 64M --network none",
        )?;
        self.expect_on_console(GREETING)?;
        self.lab
            .husk(&format!("screenshot --name {vm} screen.png"))?;
        Ok("SeaBIOS booted a SCSI disk, in a VM with a screen".into())
    }

    /// The disk is blank, so OVMF gets as far as saying that it cannot boot from it.
    fn uefi(&mut self) -> Result<String> {
        let vm = self.next_vm("uefi");
        (self.lab).spawn(
            vm,
            "--firmware uefi --disk size=1M --memory 128M --network none",
        )?;
        self.expect_on_console("BdsDxe: failed to load")?;
        Ok("OVMF started, and tried its disk".into())
    }

    /// Stops the VM of the earlier steps, if it still runs, so that a small host has room.
    fn next_vm(&mut self, name: &'static str) -> &'static str {
        let _ = self.lab.husk(&format!("stop --force {}", self.vm));
        self.vm = name;
        name
    }

    fn expect_on_console(&mut self, text: &str) -> Result<()> {
        let vm = self.vm;
        self.lab.wait_for(vm, |lab| {
            ensure!(lab.log(vm).contains(text), "the console lacks {text:?}");
            Ok(())
        })
    }

    fn husk_with_timeout(&self, command: &str, words: &str) -> Result<String> {
        let (vm, seconds) = (self.vm, self.lab.timeout.as_secs());
        (self.lab).husk(&format!(
            "{command} --name {vm} --timeout {seconds} {words}"
        ))
    }

    fn expect_text(&self, path: &str, expected: &str) -> Result<()> {
        let found = self.lab.read_text(self.vm, path)?;
        ensure!(found == expected, "{path} is {found:?}, not {expected:?}");
        Ok(())
    }

    fn expect_pattern(&self, vm: &str, path: &str, seed: u8) -> Result<()> {
        let found = self.lab.read(vm, path)?;
        ensure!(
            found == pattern(seed),
            "the guest reads wrong data in {path}"
        );
        Ok(())
    }

    /// The guest's connections were reset, so its agent may miss the first request.
    fn expect_memory_and_disk(&mut self, vm: &'static str) -> Result<()> {
        (self.lab).wait_for(vm, |lab| lab.read(vm, "/proc/version").map(drop))?;
        self.expect_pattern(vm, NOTE, 2)?;
        self.expect_pattern(vm, "/dev/vda", 3)
    }
}
