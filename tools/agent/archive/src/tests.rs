//! Archives against real folders, with the system's `tar` as a second opinion.

use std::fs;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::*;

fn shell(folder: &TempDir, script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

fn describe(folder: &TempDir, tree: &str) -> String {
    let find = r"find . -type l -printf '%p %l\n' -o -type s -o -printf '%p %y %m %Ts\n'";
    shell(folder, &format!("cd {tree}; {find} | sort"))
}

/// A folder that holds `tree`.
fn sample() -> TempDir {
    let folder = TempDir::new().unwrap();
    shell(
        &folder,
        r#"mkdir -p tree/private tree/sticky; cd tree; long=$(printf %0200d 7)
        seq 100000 >large; echo key >private/$long; echo odd >"$(printf 'a\nb\377')"; ln large same
        ln -s ./a//b/ short; ln -s ./$long//x far; chmod 666 large; chmod 700 private; chmod 1777 sticky
        touch -d @1000000000 . large private private/*"#,
    );
    folder
}

fn unpack_into(root: &Path, name: &str, archive: &[u8]) -> io::Result<Vec<std::path::PathBuf>> {
    let mut unpacker = Unpacker::confined(root, name.as_ref());
    unpacker.unpack(archive)?;
    unpacker.finish()
}

#[test]
fn a_copy_keeps_contents_modes_times_and_links_and_tar_agrees() {
    let folder = sample();
    let path = |name| folder.path().join(name);
    UnixListener::bind(path("tree/socket")).unwrap();
    let mut archive = Vec::new();
    let left_out = pack(&path("tree"), "tree".as_ref(), &mut archive).unwrap();
    assert_eq!(left_out, [path("tree/socket")]);
    let left_out = unpack_into(&path("ours"), "tree", &archive).unwrap();
    assert_eq!(left_out, [Path::new("tree/socket")]);

    fs::write(path("ours.tar"), archive).unwrap();
    shell(
        &folder,
        "mkdir by; tar -xpf ours.tar -C by; tar -cf theirs.tar -C tree .",
    );
    unpack_into(&path("theirs"), ".", &fs::read(path("theirs.tar")).unwrap()).unwrap();
    for copy in ["ours", "by/tree", "theirs"] {
        assert_eq!(describe(&folder, copy), describe(&folder, "tree"), "{copy}");
        shell(
            &folder,
            &format!("diff -r --no-dereference -x socket tree {copy}"),
        );
    }
}

#[test]
fn a_file_in_proc_is_packed_whole() {
    let (folder, mut archive) = (TempDir::new().unwrap(), Vec::new());
    pack("/proc/version".as_ref(), "version".as_ref(), &mut archive).unwrap();
    unpack_into(&folder.path().join("copy"), "version", &archive).unwrap();
    assert!(shell(&folder, "cat copy").starts_with("Linux version"));
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all_and_keeps_its_mode() {
    let (folder, mut archive) = (sample(), Vec::new());
    shell(&folder, "echo old >copy; chmod 640 copy");
    pack(
        &folder.path().join("tree/large"),
        "large".as_ref(),
        &mut archive,
    )
    .unwrap();
    let copy = folder.path().join("copy");
    assert!(unpack_into(&copy, "large", &archive[..9000]).is_err());
    assert_eq!(shell(&folder, "cat copy; ls -A"), "old\ncopy\ntree\n");
    unpack_into(&copy, "large", &archive).unwrap();
    assert_eq!(
        shell(&folder, "cmp copy tree/large; stat -c %a copy"),
        "640\n"
    );
}

#[test]
fn no_entry_leads_out_of_the_root() {
    use EntryType::{Directory, Link, Regular, Symlink};
    let folder = TempDir::new().unwrap();
    shell(&folder, "mkdir outside; echo kept >outside/file");
    let absolute = folder.path().join("outside/file");
    let archives: [&[(EntryType, &str, &str)]; 7] = [
        &[(Regular, "top/../outside/file", "")],
        &[(Regular, absolute.to_str().unwrap(), "")],
        &[(Regular, "outside/file", "")],
        &[(Symlink, "top", "outside"), (Regular, "top/file", "")],
        &[
            (Directory, "top", ""),
            (Symlink, "top/link", "../outside"),
            (Regular, "top/link/file", ""),
        ],
        &[(Directory, "top", ""), (Link, "top/alias", "top/link/file")],
        &[
            (Directory, "top", ""),
            (Link, "top/alias", "top/../outside/file"),
        ],
    ];
    for entries in archives {
        let mut builder = Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        let archive = builder.into_inner().unwrap();
        let error = unpack_into(&folder.path().join("root"), "top", &archive).unwrap_err();
        assert!(
            error.to_string().contains("would lead out"),
            "{entries:?}: {error}"
        );
    }
    assert_eq!(shell(&folder, "cat outside/*"), "kept\n");
}

#[test]
fn an_endless_name_is_not_held_in_memory() {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let folder = TempDir::new().unwrap();
    let endless = io::Read::chain(&header.as_bytes()[..], io::repeat(b'a'));
    let error = Unpacker::trusting(folder.path())
        .unpack(endless)
        .unwrap_err();
    assert!(error.to_string().contains("too long"), "{error}");
}
