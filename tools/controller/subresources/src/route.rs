//! What a method and a path ask for.

use http::Method;

pub const GROUP: &str = "subresources.kubevirt.io";

/// A request that the API knows.
#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    /// Discovery: the group's versions, and the resources of `v1`.
    Group,
    Resources,
    Version,
    Call(Call),
}

/// Something to be done to one VM.
#[derive(Debug, PartialEq, Eq)]
pub struct Call {
    /// Both are safe in a path.
    pub namespace: String,
    pub name: String,
    pub resource: Resource,
    /// The subresource and the verb, as RBAC names them.
    pub subresource: &'static str,
    pub verb: &'static str,
    pub action: Action,
}

/// The kind of object that a call names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    VirtualMachine,
    Instance,
}

/// What a call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Start,
    Stop,
    Restart,
    Migrate,
    AddVolume,
    RemoveVolume,
    Pause,
    Unpause,
    SoftReboot,
    Reset,
    Freeze,
    Unfreeze,
    GuestOsInfo,
    UserList,
    FilesystemList,
    Console,
    Vnc,
    PortForward(u16, Protocol),
}

/// The protocol of a forwarded port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// Why a request has no route.
#[derive(Debug, PartialEq, Eq)]
pub enum RouteError {
    NotFound,
    MethodNotAllowed,
    BadPort,
}

const ANY_PORT: Action = Action::PortForward(0, Protocol::Tcp);
const SUBRESOURCES: [(Resource, &str, Method, Action); 21] = {
    use Resource::{Instance, VirtualMachine};
    [
        (VirtualMachine, "start", Method::PUT, Action::Start),
        (VirtualMachine, "stop", Method::PUT, Action::Stop),
        (VirtualMachine, "restart", Method::PUT, Action::Restart),
        (VirtualMachine, "migrate", Method::PUT, Action::Migrate),
        (VirtualMachine, "addvolume", Method::PUT, Action::AddVolume),
        (
            VirtualMachine,
            "removevolume",
            Method::PUT,
            Action::RemoveVolume,
        ),
        (VirtualMachine, "portforward", Method::GET, ANY_PORT),
        // Older releases of virtctl call these unless they are given `--persist`.
        (Instance, "addvolume", Method::PUT, Action::AddVolume),
        (Instance, "removevolume", Method::PUT, Action::RemoveVolume),
        (Instance, "pause", Method::PUT, Action::Pause),
        (Instance, "unpause", Method::PUT, Action::Unpause),
        (Instance, "softreboot", Method::PUT, Action::SoftReboot),
        (Instance, "reset", Method::PUT, Action::Reset),
        (Instance, "freeze", Method::PUT, Action::Freeze),
        (Instance, "unfreeze", Method::PUT, Action::Unfreeze),
        (Instance, "guestosinfo", Method::GET, Action::GuestOsInfo),
        (Instance, "userlist", Method::GET, Action::UserList),
        (
            Instance,
            "filesystemlist",
            Method::GET,
            Action::FilesystemList,
        ),
        (Instance, "console", Method::GET, Action::Console),
        (Instance, "vnc", Method::GET, Action::Vnc),
        (Instance, "portforward", Method::GET, ANY_PORT),
    ]
};

/// Such as `virtualmachines/start`, for discovery.
pub fn subresource_names() -> impl Iterator<Item = String> {
    let all = SUBRESOURCES.into_iter();
    all.map(|(resource, name, ..)| format!("{}/{name}", resource.plural()))
}

impl Resource {
    pub fn plural(self) -> &'static str {
        match self {
            Self::VirtualMachine => "virtualmachines",
            Self::Instance => "virtualmachineinstances",
        }
    }
}

impl Route {
    /// `path` has no query, and is not decoded: no name needs escaping.
    pub fn parse(method: &Method, path: &str) -> Result<Self, RouteError> {
        let route = match Vec::from_iter(path.trim_end_matches('/').split('/'))[..] {
            ["", "apis", GROUP] => Self::Group,
            ["", "apis", GROUP, "v1"] => Self::Resources,
            ["", "apis", GROUP, "v1", "version"] => Self::Version,
            ["", "apis", GROUP, "v1", "namespaces", ref rest @ ..] => {
                return Call::parse(method, rest).map(Self::Call);
            }
            _ => return Err(RouteError::NotFound),
        };
        (method == Method::GET)
            .then_some(route)
            .ok_or(RouteError::MethodNotAllowed)
    }
}

impl Call {
    fn parse(method: &Method, steps: &[&str]) -> Result<Self, RouteError> {
        let &[namespace, plural, name, wanted, ref rest @ ..] = steps else {
            return Err(RouteError::NotFound);
        };
        let (resource, subresource, allowed, action) = SUBRESOURCES
            .into_iter()
            .find(|(resource, known, ..)| resource.plural() == plural && *known == wanted)
            .filter(|_| is_name(namespace) && is_name(name))
            .ok_or(RouteError::NotFound)?;
        let forward = |port: &str, protocol| match port.parse() {
            Ok(port @ 1..) => Ok(Action::PortForward(port, protocol)),
            _ => Err(RouteError::BadPort),
        };
        let action = match (action, rest) {
            (ANY_PORT, [port] | [port, "tcp"]) => forward(port, Protocol::Tcp)?,
            (ANY_PORT, [port, "udp"]) => forward(port, Protocol::Udp)?,
            (ANY_PORT, _) => return Err(RouteError::BadPort),
            (_, []) => action,
            _ => return Err(RouteError::NotFound),
        };
        if allowed != method {
            return Err(RouteError::MethodNotAllowed);
        }
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
            resource,
            subresource,
            verb: if method == Method::GET {
                "get"
            } else {
                "update"
            },
            action,
        })
    }
}

fn is_name(text: &str) -> bool {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    text.starts_with(|first: char| first.is_ascii_alphanumeric()) && text.bytes().all(is_allowed)
}

#[test]
fn a_path_gives_one_call_or_a_reason() {
    let parse = |method, rest| match Route::parse(
        &method,
        &format!("/apis/{GROUP}/v1/namespaces/ns/{rest}"),
    )? {
        Route::Call(call) => Ok((call.subresource, call.verb, call.action)),
        other => panic!("{other:?}"),
    };
    assert_eq!(
        parse(Method::PUT, "virtualmachines/a.b/start"),
        Ok(("start", "update", Action::Start))
    );
    assert_eq!(
        parse(Method::GET, "virtualmachineinstances/a/portforward/53/udp"),
        Ok(("portforward", "get", Action::PortForward(53, Protocol::Udp)))
    );
    for (rest, error) in [
        ("virtualmachines/a/start", RouteError::MethodNotAllowed),
        ("virtualmachines/a/console", RouteError::NotFound),
        ("virtualmachineinstances/../console", RouteError::NotFound),
        (
            "virtualmachineinstances/a%2fb/console",
            RouteError::NotFound,
        ),
        ("virtualmachines/a/portforward/0", RouteError::BadPort),
        ("virtualmachines/a/portforward/22/sctp", RouteError::BadPort),
    ] {
        assert_eq!(parse(Method::GET, rest), Err(error), "{rest}");
    }
}
