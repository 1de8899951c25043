//! Checks the guest kernel's patches against the Rust code, with no root, VM or kernel source.
//!
//! For the constants and layouts that both sides define, the patches' own C declarations are given
//! to the C compiler, followed by a static assertion of each Rust value.

use std::fmt::Display;
use std::fs::{self, File};
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::{Command, Output};

use agentvm::broker::frame::{self, Header, PortMessage};
use agentvm::fs::wire::{self, LockOut, Notice, NoticesIn, feature, hint, notice, opcode};
use agentvm_sys::guest_ioctl::{self, RelayAnswer, RelayRequest};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// What the declarations take from the rest of the kernel.
const PRELUDE: &str = "\
#include <limits.h>
#include <stddef.h>
#include <linux/fuse.h>
#include <linux/if_ether.h>
#include <linux/in6.h>
#include <linux/ioctl.h>
#include <linux/sockios.h>
typedef __u8 u8;
typedef __u32 u32;
typedef __u64 u64;
#define BIT(n) (1UL << (n))
#define __packed __attribute__((packed))
";

fn patches() -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("{CHECKOUT}/kernel-config/patches")).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// The lines that the patches add to the kernel.
fn added_source() -> String {
    let text: String = patches().iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    text.split_inclusive('\n').filter_map(|line| line.strip_prefix('+')).collect()
}

/// A C file with the patches' macros, to which a test adds declarations and assertions.
struct CFile {
    source: String,
    text: String,
}

impl CFile {
    fn new() -> Self {
        let source = added_source();
        let macros = source.split_inclusive('\n').filter(|line| line.starts_with("#define "));
        Self { text: [PRELUDE].into_iter().chain(macros).collect(), source }
    }

    /// Copies the struct or enum that has `text` on its first line or among its members, and
    /// declares it as the type `name`.
    fn declare(&mut self, name: &str, keyword: &str, text: &str) {
        let at = self.source.find(text).unwrap_or_else(|| panic!("no patch adds {text:?}"));
        let start = self.source[..at + text.len()].rfind(&format!("{keyword} ")).unwrap();
        let (body, rest) = self.source[start..].split_once('}').unwrap();
        let packed = if rest.starts_with(" __packed") { "__packed" } else { "" };
        self.text += &format!("typedef {body}}} {packed} {name};\n");
    }

    fn expect(&mut self, expression: &str, value: impl Display) {
        self.text += &format!("_Static_assert(({expression}) == {value}ULL, \"Rust differs\");\n");
    }

    fn compile(&self) -> Output {
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        fs::write(&file, &self.text).unwrap();
        Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().expect("run cc")
    }

    fn check(&self) {
        let output = self.compile();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Expects a Rust struct to have the size and offsets of the C struct that contains `$text`.
macro_rules! expect_layout {
    ($c:ident, $text:literal, $type:ident { $($field:ident: $c_field:ident),* }) => {
        let name = stringify!($type);
        $c.declare(name, "struct", $text);
        $c.expect(&format!("sizeof({name})"), size_of::<$type>());
        $($c.expect(
            &format!("offsetof({name}, {})", stringify!($c_field)),
            offset_of!($type, $field),
        );)*
    };
}

#[test]
fn the_file_server_agrees_with_the_kernel() {
    let mut c = CFile::new();
    c.expect("FUSE_AGENTVM", feature::PATCHED);
    c.expect("FUSE_AGENTVM_BIRTH", feature::BIRTH);
    c.expect("FUSE_AGENTVM_CURRENT", feature::CURRENT);
    c.expect("FUSE_REPLY_CURRENT", wire::news::CURRENT);
    c.expect("FUSE_REPLY_NO_NEWS", wire::news::NONE);
    c.expect("FUSE_KNOWS_NO_XATTRS", wire::KNOWS_NO_XATTRS);
    c.expect("FUSE_ATTR_EMPTY", hint::EMPTY);
    c.expect("FUSE_HOST_INO_BITS", wire::HOST_INODE_BITS);
    c.expect("FUSE_AGENTVM_NOTICES", opcode::NOTICES);
    c.expect("FUSE_END_OF_DIRECTORY", wire::END_OF_DIRECTORY);

    c.expect("FUSE_ATTR_NO_XATTRS", hint::NO_XATTRS);
    c.expect("FUSE_ATTR_PRIVATE", hint::PRIVATE);
    c.expect("FUSE_ATTR_PAGES_VALID", hint::PAGES_VALID);
    c.expect(&format!("FUSE_ATTR_DEVICE(1 << {})", hint::DEVICE_SHIFT), 1);

    c.declare("notice_kind", "enum", "NOTICE_ENTRY =");
    c.expect("NOTICE_ENTRY", notice::ENTRY);
    c.expect("NOTICE_INODE", notice::INODE);
    c.expect("NOTICE_EXPIRE_ALL", notice::EXPIRE_ALL);
    c.expect("NOTICE_EXPIRE_SHORT", notice::EXPIRE_SHORT);
    c.expect("NOTICE_SHRINK", notice::SHRINK);
    c.expect("NOTICE_QUIET", notice::QUIET);

    expect_layout! { c, "struct notice {", Notice {
        kind: kind, events: events, node: nodeid, child: child, cookie: cookie, name_len: namelen
    } }
    expect_layout! { c, "settle; }", NoticesIn { size: size, settle: settle } }
    expect_layout! { c, "notices, alone; }", LockOut { notices: notices, alone: alone } }
    c.check();
}

#[test]
fn the_broker_agrees_with_the_kernel() {
    let mut c = CFile::new();
    c.expect("LINK_UNIX_SOCKETS", frame::UNIX_SOCKETS);
    c.expect("FRAME_PACKET", Header::PACKET);
    c.expect("FRAME_PORT", Header::PORT);
    c.expect("PORT_CLAIM", PortMessage::CLAIM);
    c.expect("PORT_RELEASE", PortMessage::RELEASE);
    c.expect("PORT_REUSE_ADDRESS", PortMessage::REUSE_ADDRESS);
    c.expect("PORT_REUSE_PORT", PortMessage::REUSE_PORT);
    c.expect("PORT_IPV6_ONLY", PortMessage::IPV6_ONLY);

    expect_layout! { c, "struct frame_header {", Header {
        link: link, segment_size: segment_size, kind: type
    } }
    expect_layout! { c, "struct port_message {", PortMessage {
        id: id, operation: operation, protocol: protocol, flags: flags, error: error,
        address: address, port: port
    } }
    c.check();
    assert!(c.source.contains(&format!(".kind = {:?},", frame::LINK_KIND)));
}

#[test]
fn guest_init_agrees_with_the_kernel() {
    let mut c = CFile::new();
    c.expect("FUSE_IOC_AGENTVM_CATCH_UP", guest_ioctl::CATCH_UP);
    c.expect("SIOCAGENTVMATTACH", guest_ioctl::ATTACH);
    c.expect("SIOCAGENTVMDRAIN", guest_ioctl::DRAIN);
    c.expect("SIOCAGENTVMUNIX", guest_ioctl::RELAY_UNIX_SOCKETS);
    c.expect("UNIX_RELAY_CONNECT", RelayRequest::CONNECT);
    c.expect("UNIX_RELAY_BIND", RelayRequest::BIND);
    c.expect("UNIX_RELAY_CLOSE", RelayRequest::CLOSE);
    expect_layout! { c, "struct relay_request {", RelayRequest {
        id: id, socket: socket, operation: operation, kind: type, uid: uid, gid: gid
    } }
    expect_layout! { c, "struct relay_answer {", RelayAnswer { id: id, error: error, fd: fd } }
    let prefix = guest_ioctl::RELAY_PREFIX.escape_ascii();
    assert!(c.source.contains(&format!("UNIX_RELAY_PREFIX\t\"\\0{prefix}\"")));
    c.expect("MOUNT_ATTR_AGENTVM_KEEP", guest_ioctl::MOUNT_ATTR_KEEP);
    c.check();
}

#[test]
fn a_constant_that_differs_is_named() {
    let mut c = CFile::new();
    c.expect("FRAME_PORT", Header::PACKET);
    let output = c.compile();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("(FRAME_PORT) =="));
}

/// The kernel ignores a parameter that it does not know.
#[test]
fn the_machine_passes_each_parameter_that_the_patches_add() {
    let source = added_source();
    let names: Vec<_> = source
        .lines()
        .filter_map(|line| line.strip_prefix("early_param(").or(line.strip_prefix("module_param(")))
        .map(|arguments| arguments.split(',').next().unwrap().trim_matches('"'))
        .collect();
    assert!(!names.is_empty());
    for name in names {
        let mut grep = Command::new("grep");
        grep.args(["-rqE", &format!(r#"".*\b{name}\b"#), "src/arch", "src/machine"])
            .current_dir(CHECKOUT);
        assert!(
            grep.status().unwrap().success(),
            "no string in src/arch or src/machine has {name}"
        );
    }
}

#[test]
fn the_patches_are_mails_numbered_from_one() {
    for (number, path) in (1..).zip(patches()) {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(name.starts_with(&format!("{number:04}-")) && name.ends_with(".patch"), "{name}");
        // This is how `git am` reads a mail.
        let mut git = Command::new("git");
        git.args(["mailinfo", "/dev/null", "/dev/null"]).current_dir("/");
        let output = git.stdin(File::open(&path).unwrap()).output().unwrap();
        let headers = String::from_utf8(output.stdout).unwrap();
        for header in ["Author: ", "Email: ", "Subject: ", "Date: "] {
            assert!(headers.contains(header), "{name} lacks {header}");
        }
    }
}

#[test]
fn the_version_is_that_of_the_configured_kernels_file() {
    let folder = tempfile::tempdir().unwrap();
    let [config, kernel] = ["config.toml", "vmlinux"].map(|name| folder.path().join(name));
    // agentvm trusts no file that others can write, whatever the umask.
    let write = |path: &PathBuf, text: &str| {
        fs::write(path, text).unwrap();
        fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    };
    let expect = |version: &str| {
        let mut agentvm = Command::new(env!("CARGO_BIN_EXE_agentvm"));
        let output = agentvm.arg("--config").arg(&config).arg("--version").output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        let (release, spec) = (env!("CARGO_PKG_VERSION"), agentvm::plan::OCI_VERSION);
        let expected = format!("agentvm version {release}\nspec: {spec}\nkernel: {version}\n");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    };
    write(&config, &format!("version = 1\nkernel = {kernel:?}\n"));
    expect("unknown");
    write(&kernel, "Linux version 6.12.7-agentvm (");
    expect("6.12.7");
    // Docker would take a line with the word "version" for the runtime's name.
    write(&kernel, "Linux version 6.12.8-my-version (");
    expect("6.12.8");
    write(&config, "not TOML");
    expect("unknown");
}
