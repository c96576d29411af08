//! Plays the kubelet over a real socket. The cluster test has the real one.

use std::fs;

use launcher::protocol::SECRET_VARIABLE;
use tonic::client;
use tonic::transport::Channel;

use super::*;
use crate::host::tests::healthy_host;
use crate::messages::ContainerAllocateRequest;
use crate::state::StateDir;

async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn call<In, Out>(
    kubelet: &mut client::Grpc<Channel>,
    method: &'static str,
    message: In,
) -> Out
where
    In: Message + 'static,
    Out: Message + Default + 'static,
{
    kubelet.ready().await.unwrap();
    let (path, codec) = (
        PathAndQuery::from_static(method),
        ProstCodec::<In, Out>::default(),
    );
    let response = kubelet.unary(Request::new(message), path, codec).await;
    response.unwrap().into_inner()
}

#[tokio::test]
async fn the_kubelet_watches_and_allocates() {
    let root = tempfile::tempdir().unwrap();
    let state = Arc::new(StateDir::claim(&root.path().join("state")).unwrap());
    let plugin = Arc::new(DevicePlugin::new(
        healthy_host(root.path()),
        Arc::clone(&state),
        3,
        true,
    ));
    let socket = root.path().join("plugin.sock");
    let (kvm, hidden) = (
        root.path().join("sys/class/misc/kvm"),
        root.path().join("hidden"),
    );

    let play_kubelet = async {
        until(|| socket.exists()).await;
        let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display())).unwrap();
        let mut kubelet = client::Grpc::new(endpoint.connect().await.unwrap());
        call::<(), ()>(&mut kubelet, GET_OPTIONS, ()).await;
        assert!(!plugin.is_registered());

        fs::rename(&kvm, &hidden).unwrap();
        plugin.check_health();
        kubelet.ready().await.unwrap();
        let (path, codec) = (
            PathAndQuery::from_static(LIST_AND_WATCH),
            ProstCodec::<(), ListAndWatchResponse>::default(),
        );
        let lists = kubelet
            .server_streaming(Request::new(()), path, codec)
            .await;
        let mut lists = lists.unwrap().into_inner();
        assert!(lists.message().await.unwrap().unwrap().devices.is_empty());
        assert!(plugin.is_registered());
        for (from, to, expected) in [(&hidden, &kvm, "Healthy"), (&kvm, &hidden, "Unhealthy")] {
            fs::rename(from, to).unwrap();
            plugin.check_health();
            let devices = lists.message().await.unwrap().unwrap().devices;
            let health: Vec<&str> = devices
                .iter()
                .map(|device| device.health.as_str())
                .collect();
            assert_eq!(health, [expected; 3]);
        }

        let container = |id: &str| ContainerAllocateRequest {
            device_ids: vec![id.to_owned()],
        };
        let request = AllocateRequest {
            containers: vec![container("0"), container("2")],
        };
        let response: AllocateResponse = call(&mut kubelet, ALLOCATE, request).await;
        let response = &response.containers[1];
        assert_eq!(state.secrets.verify(&response.envs[SECRET_VARIABLE]), [2]);
        assert!(Path::new(&response.mounts[0].host_path).is_dir());
        let devices: Vec<&str> = response
            .devices
            .iter()
            .map(|device| device.host_path.as_str())
            .collect();
        assert_eq!(devices, ["/dev/kvm", "/dev/net/tun"]);

        drop((lists, kubelet));
        until(|| !plugin.is_registered()).await;
        fs::remove_file(&socket).unwrap();
        until(|| socket.exists()).await;
    };
    tokio::select! {
        result = serve(&plugin, &socket) => panic!("the server ended: {result:?}"),
        () = play_kubelet => {}
    }
}

#[test]
fn a_slot_can_come_without_devices() {
    let root = tempfile::tempdir().unwrap();
    let state = Arc::new(StateDir::claim(&root.path().join("state")).unwrap());
    let plugin = DevicePlugin::new(healthy_host(root.path()), Arc::clone(&state), 3, false);
    let response = plugin.allocate(&["0".into(), "1".into()]).unwrap();
    assert!(response.devices.is_empty());
    assert_eq!(
        state.secrets.verify(&response.envs[SECRET_VARIABLE]),
        [0, 1]
    );
}
