//! What the drivers of consumer cards and failing storage do, played by strict doubles, and how
//! an operator gets to see it.

mod choosing;
mod drivers;
mod files;
mod gauges;
mod nodes;
mod proofs;
mod residency;
mod takeovers;
mod watching;

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// Builds a double into the daemon's folder as `name`, and returns its path.
pub fn build_double(launch: &Launch, source: &str, name: &str, libraries: &[&str]) -> String {
    let built = launch.folder.path().join(name);
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]).arg(repository(source));
    output_of(cc.arg("-o").arg(&built).arg("-Wl,--no-as-needed").args(libraries));
    built.to_str().unwrap().into()
}

/// Has a double answer for the kernel's driver on the render nodes of a [`Host`].
fn with_render_nodes(launch: Launch) -> Launch {
    let double = build_double(&launch, "tests/host/render_node.c", "render-node.so", &[]);
    launch.variable("LD_PRELOAD", &double)
}

/// With a libcuda that is installed and does not start.
fn with_failing_cuda(launch: Launch) -> Launch {
    build_double(&launch, "tests/host/failing_cuda.c", "libcuda.so.1", &[]);
    let folder = launch.folder.path().to_str().unwrap().to_owned();
    launch.variable("LD_LIBRARY_PATH", &folder)
}

/// The paths that contain `name`, among the files that either process has open.
pub fn open_files(daemon: &Daemon, name: &str) -> Vec<PathBuf> {
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let both = [daemon.process.id(), daemon.child()].into_iter().flat_map(descriptors);
    let files = both.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    files.filter(|file| file.to_string_lossy().contains(name)).collect()
}

fn first_device(daemon: &Daemon) -> Value {
    daemon.status()["devices"][0].take()
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub fn metrics(address: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// A made-up `/sys`, `/dev` and `/proc`, in the daemon's folder. On it, `sim:N` is a discrete
/// card at `0000:51:0N.0`.
struct Host(PathBuf);

impl Host {
    fn for_launch(launch: Launch) -> (Self, Launch) {
        let root = launch.folder.path().join("host");
        let launch = launch.hooks("sim-cards").variable("VRAM_TEST_HOST", root.to_str().unwrap());
        (Self(root), launch)
    }

    fn write(&self, path: impl AsRef<Path>, contents: &str) {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn add_card(&self, address: &str, driver: &str, attributes: &[(&str, &str)]) {
        let folder = Path::new("sys/bus/pci/devices").join(address);
        self.write(folder.join("drm/renderD128/dev"), "226:128\n");
        self.write("dev/dri/renderD128", "");
        for (name, value) in attributes {
            self.write(folder.join(name), value);
        }
        let link = self.0.join(folder).join("driver");
        std::os::unix::fs::symlink(format!("../../drivers/{driver}"), link).unwrap();
    }
}
