//! Several disks, status, metrics, limits and confinement.

mod landlock;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::support::front::{DATA, DISCARD, IN, range};
use crate::support::ring::writable;
use crate::support::*;

const TWO_DISKS: &str = "control = 'control.sock'\n\
    [[disk]]\nsocket-path = 'disk.sock'\nsize = '8M'\ndevice = 'sim:0'\n\
    [[disk]]\nsocket-path = 'other.sock'\nsize = '8 MiB'\ndevice = ['sim:0', 'ram']\n";

fn from_file(config: &str) -> Launch {
    Launch::bare("--config disks.toml").file("disks.toml", config)
}

#[test]
fn disks_share_a_device_and_cannot_read_stall_or_break_each_other() {
    let daemon = from_file(TWO_DISKS).start();
    let (mut good, mut bad) =
        (Front::connect(&daemon.socket()), Front::connect(&daemon.path("other.sock")));
    let mut model = Model::filled(&mut good, 1);
    Model::new(8 * MIB, 0).check_all(&mut bad);
    assert_eq!(daemon.status()["devices"][1]["used-bytes"], 12 * MIB);
    let mut others = Model::filled(&mut bad, 2);
    beside(|| others.round(&mut bad), || model.rounds(&mut good, 10));
    daemon.run("limit --disk other --max-iops 1");
    (0..50).for_each(|_| _ = bad.submit(0, &bad.chain(IN, 0, &[writable(DATA, MIB)])));
    bad.memory.file.set_len(0).unwrap();
    bad.send_raw(&[1], &[]).unwrap();
    model.rounds(&mut good, 10);
    daemon.run("remove other --force");
    model.check_all(&mut good);
    assert_eq!(good.reconnects, 0);
}

#[test]
fn a_config_file_with_a_mistake_starts_nothing() {
    assert_contains(
        &from_file(&TWO_DISKS.replace("size = '8 MiB'", "sise = 1")).fails(),
        "line 8 (`sise = 1`): unknown field `sise`",
    );
    assert_contains(
        &from_file(&TWO_DISKS.replace("other.sock", "disk.sock")).fails(),
        "named 'disk' already",
    );
    assert_contains(&from_file(&TWO_DISKS.replace("8 MiB", "9G")).fails(), "disk 'other': sim:0");
}

#[test]
fn disks_are_added_listed_and_removed_and_that_survives_a_crash() {
    let daemon = from_file("control = 'control.sock'").start();
    assert_contains(&daemon.run("add --socket-path a.sock --size 4M --device sim:0"), "snippet");
    daemon.run("add --socket-path b.sock --size 4M --device ram --name second");
    assert_contains(&daemon.refuses("add --socket-path c.sock --name a"), "already");
    assert_contains(
        &daemon.refuses("add --socket-path c.sock --size 9G --device sim:0"),
        "is needed",
    );
    assert_contains(&daemon.refuses("wipe"), "name one with --disk");
    let mut front = Front::connect(&daemon.path("a.sock"));
    let model = Model::filled(&mut front, 1);
    assert_contains(&daemon.refuses("remove a"), "is in use");
    daemon.run("remove second");
    daemon.run("restart");
    model.check_all(&mut front);
    assert_eq!(
        daemon.run("list").lines().skip(1).map(|line| &line[..2]).collect::<Vec<_>>(),
        ["a "]
    );
    assert!(!daemon.path("b.sock").exists() && !daemon.path("c.sock").exists());
}

#[test]
fn the_control_socket_answers_nonsense_with_an_error() {
    let daemon = Daemon::start("--size 1M --device ram");
    for line in [
        "",
        "status",
        "[]",
        r#"{"command": "fly"}"#,
        r#"{"command": "wipe", "dsk": "x"}"#,
        r#"{"command": "add", "disk": {}}"#,
    ] {
        assert!(daemon.send(line).last().unwrap()["error"].is_string(), "{line}");
    }
    assert_eq!(daemon.status()["restarts"], 0);
}

#[test]
fn status_and_metrics_count_exactly() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    eventually("the port is free", || TcpStream::connect(address).is_err());
    let daemon =
        Daemon::start(&format!("--size 8M --device sim:0 --pin never --metrics {address}"));
    // Making the disk was work for the device too.
    let staged = || daemon.status()["devices"][0]["staged-bytes"].as_u64().unwrap();
    let staged_at_start = staged();
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[1; 8192]).unwrap();
    (0..3).for_each(|_| _ = front.read(0, 512).unwrap());
    front.zero(DISCARD, &range(0, MIB, 0)).unwrap();
    front.read(8 * MIB, 512).unwrap_err();
    let disk = daemon.disk();
    let counts = ["reads", "read-bytes", "writes", "written-bytes", "discarded-bytes", "errors"];
    assert_eq!(
        counts.map(|name| disk["queues"][0]["io"][name].as_u64().unwrap()),
        [3, 1536, 1, 8192, MIB, 1]
    );
    assert!(disk["io"]["p50-ns"].as_u64() > Some(0));
    assert!(daemon.status()["devices"][0]["p50-ns"].as_u64() > Some(0));
    assert_eq!(staged() - staged_at_start, 8192 + 1536);
    assert_eq!(
        (&disk["client"]["pid"], &disk["homes"][0]["pin"]),
        (&json!(std::process::id()), &json!("staged (pinning is turned off)"))
    );
    let get = |path: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
            .unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    assert_contains(
        &get("/metrics"),
        "vram_request_bytes_total{disk=\"disk\",queue=\"0\",op=\"read\"} 1536\n",
    );
    assert_contains(
        &get("/metrics"),
        "vram_device_latency_seconds{device=\"sim:0\",percentile=\"50\"} 0.",
    );
    assert_contains(&get("/"), "404");
    daemon.run("restart");
    assert_contains(&get("/metrics"), "vram_restarts_total 1\n");
}

#[test]
fn a_limit_holds_requests_back_until_it_is_lifted() {
    let daemon = Daemon::start("--size 8M --device ram --max-bandwidth 1K");
    let mut front = Front::connect(&daemon.socket());
    // This one is paid for in 17 minutes.
    front.read(0, MIB).unwrap();
    front.submit(0, &front.chain(IN, 0, &[writable(DATA, 512)]));
    assert_stays("the request waits", 300, || front.rings[0].used_index(&front.memory) == 1);
    assert_eq!(front.stop_ring(0), 1);
    front.start_rings().unwrap();
    assert_contains(&daemon.run("limit --max-bandwidth 0"), "none");
    assert_eq!(front.wait(0).1, 513);
}

#[test]
fn queue_threads_are_pinned_in_turn() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..1024).filter(|&cpu| allowed.is_set(cpu)).collect();
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    let daemon = Daemon::start(&format!("--size 8M --device ram --cpus {last},{first}"));
    let mut front = Front::with_queues(&daemon.socket(), 3);
    Model::new(8 * MIB, 1).rounds(&mut front, 3);
    assert_eq!(daemon.queue_threads().len(), 3);
    for (thread, cpu) in daemon.queue_threads().iter().zip([last, first, last]) {
        assert_contains(thread, &format!("Cpus_allowed_list:\t{cpu}\n"));
    }
}

/// The flags of each mapping whose first line has `name`.
fn mapping_flags(daemon: &Daemon, name: &str) -> Vec<String> {
    let maps = daemon.proc("smaps");
    let flags = maps
        .split(name)
        .skip(1)
        .map(|rest| rest.lines().find(|it| it.starts_with("VmFlags")).unwrap());
    flags.map(String::from).collect()
}

#[test]
fn lock_memory_is_refused_under_a_memlock_limit() {
    let launch = Launch::new("--size 8M --device ram --lock-memory").confined();
    let mut command = launch.command();
    let limit = libc::rlimit { rlim_cur: 1 << 16, rlim_max: 1 << 16 };
    let lower = move || {
        // SAFETY: the pointer is to a live value.
        let status = unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) };
        if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    };
    // SAFETY: the closure only makes a system call.
    let output = unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, lower) }
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&String::from_utf8_lossy(&output.stderr), "needs an unlimited memlock limit");
}

#[test]
#[ignore = "needs root, to lock memory without a limit"]
fn lock_memory_locks_ours_and_not_the_guests() {
    let daemon = Daemon::start("--size 8M --device ram --lock-memory");
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1);
    let locked = |name| {
        mapping_flags(&daemon, name).iter().map(|flags| flags.contains(" lo ")).collect::<Vec<_>>()
    };
    assert_eq!(
        [locked("[heap]"), locked("memfd:vram-disk"), locked("memfd:guest")],
        [vec![true], vec![true; 2], vec![false]]
    );
}

#[test]
fn sockets_are_private_and_no_core_holds_guest_data() {
    let group = if rustix::process::geteuid().is_root() {
        65534
    } else {
        rustix::process::getegid().as_raw()
    };
    let daemon = Daemon::start("--size 8M --device ram");
    daemon.run(&format!(
        "add --socket-path shared.sock --size 1M --device ram --socket-group {group}"
    ));
    let file = |name| std::fs::metadata(daemon.path(name)).unwrap();
    assert_eq!(
        ["disk.sock", "control.sock", "shared.sock"].map(|name| file(name).mode() & 0o777),
        [0o600, 0o600, 0o660]
    );
    assert_eq!(file("shared.sock").gid(), group);
    let _front = Front::connect(&daemon.socket());
    assert_contains(&mapping_flags(&daemon, "memfd:guest")[0], " dd");
    let limits = daemon.proc("limits");
    assert_eq!(
        limits.lines().find(|it| it.contains("core")).unwrap().split_whitespace().nth(5),
        Some("0")
    );
    assert_eq!(Daemon::start("--size 1M --device ram --seccomp log").proc_status("Seccomp"), 2);
}

#[test]
fn an_idle_daemon_sleeps() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::with_queues(&daemon.socket(), 4);
    Model::new(8 * MIB, 1).rounds(&mut front, 5);
    eventually("no queue thread wakes", || {
        let switches = || -> Vec<_> {
            daemon
                .queue_threads()
                .iter()
                .map(|it| it.split("voluntary").skip(1).collect::<String>())
                .collect()
        };
        let before = switches();
        pause(600);
        switches() == before && daemon.queue_threads().iter().all(|it| it.contains("S (sleeping)"))
    });
}

/// Code in the serving process, as after a break-in. It runs when the process starts a thread for a
/// command, and writes down which of its attempts worked.
const INTRUDER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
int pthread_setname_np(pthread_t thread, const char *name) {
  if (!strcmp(name, "command") && !unlink("intrude")) {
    FILE *report = fopen("report", "w");
    pid_t child = fork();
    if (!child) _exit(0);
    fprintf(report, "fork=%d network=%d signal=%d\n", child > 0, socket(AF_INET, SOCK_STREAM, 0) >= 0, !kill(getppid(), 0));
    struct sockaddr_un address = {AF_UNIX, "control.sock"};
    char reply[200] = "", request[] = "{\"command\": \"restart\", \"binary\": \"nowhere\"}\n";
    int control = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(control, (void *)&address, sizeof address)) fputs("no connection", report);
    else if (write(control, request, sizeof request - 1) > 0 && read(control, reply, sizeof reply - 1) > 0) fputs(reply, report);
    fclose(report);
  }
  return ((int (*)(pthread_t, const char *))dlsym(RTLD_NEXT, "pthread_setname_np"))(thread, name);
}
"#;

#[test]
fn a_serving_process_that_is_broken_into_is_denied_a_way_out() {
    for (seccomp, outcome) in
        [("on", "fork=0 network=0 signal=0"), ("off", "fork=1 network=1 signal=1")]
    {
        let launch = Launch::new(&format!("--size 1M --device ram --seccomp {seccomp}"))
            .file("intruder.c", INTRUDER)
            .file("intrude", "");
        let library = launch.folder.path().join("intruder.so");
        let mut cc = std::process::Command::new("cc");
        output_of(
            cc.args(["-shared", "-fPIC", "intruder.c", "-o"])
                .arg(&library)
                .current_dir(&launch.folder),
        );
        let daemon = launch.variable("LD_PRELOAD", library.to_str().unwrap()).start();
        daemon.status();
        let report = std::fs::read_to_string(daemon.path("report")).unwrap();
        assert_contains(&report, outcome);
        // A new kernel's Landlock refuses the connection already.
        assert!(
            report.contains("the serving process may not send commands")
                || (seccomp == "on" && report.contains("no connection")),
            "{report}"
        );
    }
}

#[test]
fn a_queue_that_always_polls_needs_no_kick_and_still_stops() {
    let daemon = Daemon::start("--size 8M --device sim:0 --poll always");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    assert_stays("the queue polls", 600, || daemon.queue_threads()[0].contains("R (running)"));
    let chain = front.chain(IN, 0, &[writable(DATA, 512)]);
    front.rings[0].post(&front.memory, &chain);
    assert_eq!(front.wait(0).1, 513);
    daemon.run("move --from sim:0 --to ram");
    daemon.run("restart");
    model.check_all(&mut front);
}
