//! A Firecracker client that knows nothing of Husk: the `fctools` crate.

use std::path::Path;
use std::time::Duration;

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::VmState;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::*;
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::PrepareVmFromSnapshotOptions;
use fctools::vmm::arguments::jailer::JailerArguments;
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::either::EitherVmmExecutor;
use fctools::vmm::executor::jailed::{FlatVirtualPathResolver, JailedVmmExecutor};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::id::VmmId;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{MovedResourceType, ResourceType};
use futures_util::io::BufReader;
use futures_util::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt};
use husk_tests::{Netns, fixture, json, program, scratch, wait_timeout};

type Executor = EitherVmmExecutor<FlatVirtualPathResolver>;
type Vm = fctools::vm::Vm<Executor, DirectProcessSpawner, TokioRuntime>;

/// Link-local as the service requires, and not any cloud's. The VMM answers for it.
const METADATA: &str = "169.254.7.7";

struct Console(
    BufReader<Box<dyn AsyncRead + Unpin>>,
    Box<dyn AsyncWrite + Unpin>,
);

impl Console {
    fn of(vm: &mut Vm) -> Self {
        let pipes = vm.take_pipes().unwrap();
        Self(
            BufReader::new(Box::new(pipes.stdout)),
            Box::new(pipes.stdin),
        )
    }

    async fn line_after(&mut self, prefix: &str) -> String {
        loop {
            let mut line = String::new();
            assert_ne!(
                self.0.read_line(&mut line).await.unwrap(),
                0,
                "the VM ended before {prefix:?}"
            );
            eprint!("{line}");
            if let Some((_, rest)) = line.split_once(prefix) {
                return rest.trim().into();
            }
        }
    }

    async fn run(&mut self, command: &str) -> String {
        self.1
            .write_all(format!("echo \"result: $({command})\"\n").as_bytes())
            .await
            .unwrap();
        self.line_after("result: ").await
    }

    async fn metadata(&mut self, path: &str) -> String {
        let request =
            r"PUT /latest/api/token HTTP/1.0\r\nX-metadata-token-ttl-seconds: 600\r\n\r\n";
        let token = self
            .run(&format!(
                "printf '{request}' | socat -t 60 - TCP:{METADATA}:80 | tail -n 1"
            ))
            .await;
        self.run(&format!(
            "wget -q -O - --header 'X-metadata-token: {token}' http://{METADATA}{path} | md5sum"
        ))
        .await
    }
}

fn executor(folder: &Path, name: &str, jailed: bool) -> Executor {
    if !jailed {
        let arguments = VmmArguments::new(VmmApiSocket::Enabled(folder.join(name)));
        return EitherVmmExecutor::Unrestricted(UnrestrictedVmmExecutor::new(arguments));
    }
    let jail =
        JailerArguments::new(VmmId::new(name).unwrap()).chroot_base_dir(folder.join("jails"));
    let arguments = VmmArguments::new(VmmApiSocket::Enabled("/api.sock".into()));
    EitherVmmExecutor::Jailed(JailedVmmExecutor::new(
        arguments,
        jail,
        FlatVirtualPathResolver,
    ))
}

async fn drive(folder: &Path, jailed: bool) {
    let ownership = if jailed {
        VmmOwnershipModel::Downgraded { uid: 107, gid: 107 }
    } else {
        VmmOwnershipModel::Shared
    };
    let mut resources = ResourceSystem::new(DirectProcessSpawner, TokioRuntime, ownership);
    let mut copy_of = |name: &str| {
        let copy = folder.join(name.replace('/', "-"));
        std::fs::copy(fixture(name), &copy).unwrap();
        resources
            .create_resource(
                copy,
                ResourceType::Moved(MovedResourceType::HardLinkedOrCopied),
            )
            .unwrap()
    };
    let data = VmConfigurationData {
        boot_source: BootSource {
            kernel_image: copy_of("small-kernel/vmlinux"),
            boot_args: Some("console=ttyS0 quiet reboot=k panic=1".into()),
            initrd: None,
        },
        drives: vec![Drive {
            drive_id: "root".into(),
            is_root_device: true,
            cache_type: None,
            partuuid: None,
            is_read_only: Some(true),
            block: Some(copy_of("busybox/root.ext4")),
            rate_limiter: None,
            io_engine: Some(DriveIoEngine::Async),
            socket: None,
        }],
        machine_configuration: MachineConfiguration {
            vcpu_count: 1,
            mem_size_mib: 96,
            smt: Some(false),
            track_dirty_pages: Some(true),
            huge_pages: None,
        },
        cpu_template: None,
        network_interfaces: vec![NetworkInterface {
            iface_id: "eth0".into(),
            host_dev_name: "tap0".into(),
            guest_mac: None,
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        }],
        balloon_device: Some(BalloonDevice {
            amount_mib: 0,
            deflate_on_oom: true,
            stats_polling_interval_s: Some(1),
        }),
        vsock_device: None,
        logger_system: None,
        metrics_system: None,
        mmds_configuration: Some(MmdsConfiguration {
            version: MmdsVersion::V2,
            network_interfaces: vec!["eth0".into()],
            ipv4_address: METADATA.parse().ok(),
        }),
        entropy_device: Some(EntropyDevice { rate_limiter: None }),
    };
    let installation =
        VmmInstallation::new(program("husk-vmm"), program("husk-jailer"), "unused".into());
    let configuration = VmConfiguration::New {
        init_method: InitMethod::ViaApiCalls,
        data,
    };
    let mut vm = Vm::prepare(
        executor(folder, "first", jailed),
        resources,
        installation,
        configuration,
    )
    .await
    .unwrap();
    vm.start(wait_timeout()).await.unwrap();
    assert_eq!(vm.get_firecracker_version().await.unwrap(), "1.16.0");
    assert_eq!(
        vm.get_machine_configuration().await.unwrap().mem_size_mib,
        96
    );
    let mut console = Console::of(&mut vm);
    console.line_after("guest: ready").await;

    // It takes many TCP segments.
    let document = json!({"latest": {"data": "x".repeat(30_000)}});
    let digest = console
        .run("head -c 30000 /dev/zero | tr '\\0' x | md5sum")
        .await;
    vm.create_mmds_untyped(&document).await.unwrap();
    console.run(&format!("ip address add 10.0.0.2/24 dev eth0; ip link set eth0 up; ip route add {METADATA} dev eth0")).await;
    assert_eq!(console.metadata("/latest/data").await, digest);

    vm.update_balloon_device(UpdateBalloonDevice { amount_mib: 16 })
        .await
        .unwrap();
    while vm.get_balloon_statistics().await.unwrap().actual_mib != 16 {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert!(
        vm.get_balloon_statistics()
            .await
            .unwrap()
            .free_memory
            .is_some_and(|bytes| bytes > 0)
    );

    console.run("echo remembered >/tmp/note").await;
    vm.pause().await.unwrap();
    assert!(vm.get_info().await.unwrap().is_paused);
    let inside = if jailed { Path::new("/") } else { folder };
    let mut produced = |name| {
        vm.get_resource_system_mut()
            .create_resource(inside.join(name), ResourceType::Produced)
            .unwrap()
    };
    let request = CreateSnapshot {
        snapshot_type: Some(SnapshotType::Full),
        snapshot: produced("state"),
        mem_file: produced("memory"),
    };
    let mut snapshot = vm.create_snapshot(request).await.unwrap();
    snapshot
        .copy(
            &TokioRuntime,
            folder.join("kept-state"),
            folder.join("kept-memory"),
        )
        .await
        .unwrap();
    vm.resume().await.unwrap();
    vm.shutdown([VmShutdownAction {
        method: VmShutdownMethod::Kill,
        timeout: None,
        graceful: false,
    }])
    .await
    .unwrap();

    let options = PrepareVmFromSnapshotOptions {
        executor: executor(folder, "second", jailed),
        process_spawner: DirectProcessSpawner,
        runtime: TokioRuntime,
        moved_resource_type: MovedResourceType::HardLinkedOrCopied,
        ownership_model: ownership,
        enable_diff_snapshots: Some(false),
        resume_vm: Some(true),
    };
    let mut restored = snapshot.prepare_vm(&mut vm, options).await.unwrap();
    vm.cleanup().await.unwrap();
    restored.start(wait_timeout()).await.unwrap();
    let mut console = Console::of(&mut restored);
    assert_eq!(console.run("cat /tmp/note").await, "remembered");
    restored.create_mmds_untyped(&document).await.unwrap();
    assert_eq!(console.metadata("/latest/data").await, digest);
    console.1.write_all(b"reboot\n").await.unwrap();
    while restored.get_state() == VmState::Running {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert_eq!(restored.get_state(), VmState::Exited);
    restored.cleanup().await.unwrap();
}

fn boots_serves_metadata_balloons_and_restores(jailed: bool) {
    let (folder, netns) = (scratch(), Netns::new());
    netns.add_tap("tap0", "10.0.0.1/24");
    netns.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime
            .block_on(async {
                tokio::time::timeout(2 * wait_timeout(), drive(folder.path(), jailed)).await
            })
            .expect("it ends in time");
    });
}

#[test]
fn without_the_jailer() {
    boots_serves_metadata_balloons_and_restores(false);
}

#[test]
fn with_the_jailer() {
    boots_serves_metadata_balloons_and_restores(true);
}
