//! The serving process gives up file access, and what the operator names still works.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Without the folder of simulated faults, which a test's daemon may otherwise use freely.
fn confined(launch: Launch) -> Launch {
    launch.variable("VRAM_TEST_FAULTS", "")
}

/// Code in the serving process, as after a break-in. In each thread for a command, it logs which of
/// its attempts have worked, on the daemon's own folder.
const INTRUDER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static int broker = -1;

/* The first socket pair that the process has made itself leads to the broker. */
static void find_broker(void) {
  for (int fd = 3; fd < 64 && broker < 0; fd++) {
    struct ucred peer;
    socklen_t len = sizeof peer;
    if (!getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &len) && peer.pid == getpid()) broker = fd;
  }
}

static int broker_agrees(const char *call) {
  int pair[2];
  char space[CMSG_SPACE(sizeof(int))] = {0}, reply[300] = "";
  struct iovec notice = {"\"Session\"", 9};
  struct msghdr message = {.msg_iov = &notice, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof space};
  struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair)) return 0;
  *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(rights), &pair[1], sizeof(int));
  sendmsg(broker, &message, MSG_NOSIGNAL);
  close(pair[1]);
  int agrees = send(pair[0], call, strlen(call), MSG_NOSIGNAL) > 0 && read(pair[0], reply, sizeof reply - 1) > 0 && strstr(reply, "Ok");
  close(pair[0]);
  return agrees;
}

int pthread_setname_np(pthread_t thread, const char *name) {
  if (!strcmp(name, "command") && !access("intrude", F_OK)) {
    dprintf(2, "read=%d write=%d list=%d create=%d rename=%d\n", open("secret", O_RDONLY) >= 0, open("secret", O_WRONLY) >= 0,
            open(".", O_RDONLY) >= 0, open("planted", O_CREAT | O_WRONLY, 0600) >= 0, !rename("planted", "moved") || !unlink("spare"));
    find_broker();
    dprintf(2, "named=%d secret=%d replace=%d\n", broker_agrees("{\"OpenImage\": \"base\"}"), broker_agrees("{\"OpenImage\": \"secret\"}"),
            broker_agrees("{\"NewImage\": {\"path\": \"base\", \"is_only_copy\": true}}"));
  }
  return ((int (*)(pthread_t, const char *))dlsym(RTLD_NEXT, "pthread_setname_np"))(thread, name);
}
"#;

#[test]
#[ignore = "needs a kernel with Landlock"]
fn a_serving_process_that_is_broken_into_gets_no_file_that_the_operator_has_not_named() {
    let build = tempfile::tempdir().unwrap();
    fs::write(build.path().join("intruder.c"), INTRUDER).unwrap();
    output_of(Command::new("cc").args(["-shared", "-fPIC", "intruder.c"]).current_dir(&build));
    let library = build.path().join("a.out");
    for (seccomp, state, outcome) in [
        (
            "on",
            "Landlock: on",
            "read=0 write=0 list=0 create=0 rename=0\nnamed=1 secret=0 replace=0",
        ),
        ("off", "Landlock: off", "read=1 write=1 list=1 create=1 rename=1\n"),
    ] {
        let launch = confined(Launch::new(&format!("--size 1M --device ram --seccomp {seccomp}")))
            .variable("LD_PRELOAD", library.to_str().unwrap());
        let launch = ["secret", "spare", "base"].iter().fold(launch, |it, name| it.file(name, "x"));
        let daemon = launch.start();
        fs::write(daemon.path("intrude"), "").unwrap();
        let disk = json!({"socket-path": "a.sock", "device": "ram", "load": "base"});
        let add = json!({"command": "add", "disk": disk}).to_string();
        let reply = daemon.send(&add).last().unwrap();
        fs::remove_file(daemon.path("intrude")).unwrap();
        assert_contains(&daemon.log(), outcome);
        assert!(reply["ok"].is_object(), "{reply}");
        assert_contains(&daemon.run("status -v"), state);
    }
}

#[test]
fn files_that_are_named_later_work_also_in_the_next_serving_process() {
    let first = "control = 'control.sock'\n[[disk]]\nsocket-path = 'disk.sock'\nsize = '4M'\ndevice = 'sim:0'\n";
    let mut daemon = confined(Launch::bare("--config config").file("config", first)).start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    fs::create_dir(daemon.path("folder")).unwrap();
    for words in ["park --to file:folder", "restart", "unpark", "move --from sim:0 --to file:."] {
        daemon.run(words);
        model.check_all(&mut front);
    }
    let saved = daemon.send(r#"{"command": "save", "file": "base"}"#).last().unwrap();
    assert!(saved["ok"].is_object(), "{saved}");
    let disk = |name: &str| {
        format!(
            "[[disk]]\nsocket-path = '{name}.sock'\ndevice = 'ram'\nload = 'base'\nsave-on-exit = '{name}'\n"
        )
    };
    fs::write(daemon.path("config"), first.to_owned() + &disk("a")).unwrap();
    fs::write(daemon.path("attached"), first.to_owned() + &disk("a") + &disk("b")).unwrap();
    daemon.run("reload");
    daemon.run("reload --config attached");
    daemon.run("add --socket-path c.sock --device ram --load base --save-on-exit c");
    drop(front);
    daemon.replace_child();
    assert!(daemon.stop().success());
    for name in ["a", "b", "c"] {
        assert!(fs::read(daemon.path(name)).unwrap() == model.bytes, "{name}");
    }
}

#[test]
fn a_disk_is_saved_though_the_parent_and_its_standby_have_been_killed() {
    let mut daemon = confined(Launch::new("--size 1M --device ram --save-on-exit image")).start();
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 1);
    eventually("the guest has left", || daemon.disk()["client"].is_null());
    daemon::signal(daemon.parent(), Signal::STOP);
    daemon::signal(daemon.standby(), Signal::KILL);
    daemon.process.kill().unwrap();
    eventually("the disk is saved", || daemon.log().contains("saved to"));
    assert!(fs::read(daemon.path("image")).unwrap() == model.bytes);
}

#[test]
#[ignore = "needs a kernel with Landlock"]
fn a_restart_replaces_a_file_broker_that_was_killed() {
    let daemon = confined(Launch::new("--size 1M --device ram --save-on-exit image")).start();
    let child = daemon.child();
    let is_broker = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("PPid:\t{child}\n"))
    };
    let pids = fs::read_dir("/proc").unwrap().flatten();
    let mut pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    daemon::signal(pids.find(is_broker).unwrap(), Signal::KILL);
    assert_contains(&daemon.refuses("remove disk"), "`restart` starts a new one");
    daemon.run("restart");
    daemon.run("remove disk");
    assert!(daemon.path("image").exists());
}

#[test]
#[ignore = "needs a kernel with Landlock"]
fn a_card_that_returns_with_new_nodes_while_parked_gets_a_new_serving_process() {
    let daemon = Launch::new("--size 4M --device sim:0").variable("VRAM_TEST_HOST", "host").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.run("park");
    let child = daemon.child();
    fs::create_dir_all(daemon.path("host/dev/dri")).unwrap();
    daemon.run("unpark");
    assert_ne!(daemon.child(), child);
    assert_eq!(daemon.held_on("sim:0"), 4 * MIB);
    model.check_all(&mut front);
}
