//! Looks users up in `/etc/passwd` and `/etc/group`, since a static program cannot use NSS.

use rustix::process::{Gid, Uid};

use crate::error::{Error, Result};

/// The user and groups that a command runs as.
#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub home: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

impl Account {
    /// Finds `USER` or `USER:GROUP`. A number needs no entry, as in a container.
    pub fn find(wanted: &str) -> Result<Self> {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into();
        let (passwd, group): (String, String) = (read("/etc/passwd"), read("/etc/group"));
        Self::find_in(wanted, &passwd, &group)
    }

    fn find_in(wanted: &str, passwd: &str, groups: &str) -> Result<Self> {
        let (user, group) = wanted
            .split_once(':')
            .map_or((wanted, None), |(u, g)| (u, Some(g)));
        let entry = rows::<7>(passwd).find(|[name, _, uid, ..]| [*name, *uid].contains(&user));
        let [name, _, uid, gid, _, home, _] = entry.unwrap_or([user, "", user, user, "", "/", ""]);
        let gid = group.map_or(gid, |group| {
            rows::<4>(groups)
                .find(|[name, ..]| *name == group)
                .map_or(group, |[_, _, gid, _]| gid)
        });
        let missing = |kind, name| Error::new(format!("the guest has no {kind} {name:?}"));
        Ok(Self {
            name: name.into(),
            home: home.into(),
            uid: Uid::from_raw(id(uid).ok_or_else(|| missing("user", user))?),
            gid: Gid::from_raw(id(gid).ok_or_else(|| missing("group", gid))?),
            groups: rows::<4>(groups)
                .filter(|[.., members]| members.split(',').any(|member| member == name))
                .filter_map(|[_, _, gid, _]| id(gid).map(Gid::from_raw))
                .collect(),
        })
    }
}

/// The kernel takes the highest id to mean "leave it as it is", which would be root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    table
        .lines()
        .filter_map(|line| line.split(':').collect::<Vec<_>>().try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(wanted: &str) -> Result<(u32, u32, Vec<u32>)> {
        let passwd = "root:x:0:0::/root:/bin/sh\nweb:x:33:34:Web:/srv:/bin/false\n";
        let account = Account::find_in(wanted, passwd, "adm:x:4:web,other\nstaff:x:50:\n")?;
        let groups = account.groups.iter().map(|gid| gid.as_raw()).collect();
        Ok((account.uid.as_raw(), account.gid.as_raw(), groups))
    }

    #[test]
    fn users_are_found_by_name_or_number() {
        assert_eq!(ids("web").unwrap(), (33, 34, vec![4]));
        assert_eq!(ids("33:staff").unwrap(), (33, 50, vec![4]));
        assert_eq!(ids("1000").unwrap(), (1000, 1000, vec![]));
        assert_eq!(
            ids("nobody").unwrap_err().to_string(),
            r#"the guest has no user "nobody""#
        );
        assert_eq!(
            ids("web:dev").unwrap_err().to_string(),
            r#"the guest has no group "dev""#
        );
        assert!(ids("4294967295").is_err());
    }
}
