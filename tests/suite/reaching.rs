//! Finding a daemon, who may tell it what, and whose rights open a file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::support::*;

const NOBODY: u32 = 65534;

/// A subcommand with no --control, for a user whose runtime folder is `runtime`.
fn command(runtime: &Path, words: &str) -> Command {
    let mut command = Command::new(daemon::binary());
    command.args(words.split_whitespace()).env("XDG_RUNTIME_DIR", runtime);
    command.env_remove("VHOST_USER_VRAM_CONTROL");
    command
}

fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn commands_find_a_daemon_that_was_given_no_control_socket_and_a_second_starts_too() {
    let runtime = tempfile::tempdir().unwrap();
    let runtime = runtime.path();
    let start = |name: &str| {
        let launch = Launch::bare(&format!("--socket-path {name}.sock --size 8M --device sim:0"));
        launch.variable("XDG_RUNTIME_DIR", runtime.to_str().unwrap()).start()
    };
    let mut first = start("first");
    assert_contains(&output_of(&mut command(runtime, "park")), "sim:0 is released");
    assert_contains(&output_of(&mut command(runtime, "status --disk first")), "PARKED: 8 MiB");
    let second = start("second");
    let path = runtime.join(format!("vhost-user-vram/control-{}.sock", second.process.id()));
    assert_contains(&second.log(), &format!("need --control {}", path.display()));
    assert_contains(&output_of(&mut command(runtime, "list")), "first");
    let by_variable = output_of(command(runtime, "list").env("VHOST_USER_VRAM_CONTROL", &path));
    assert!(by_variable.contains("second") && !by_variable.contains("first"));
    assert!(first.stop().success());
    assert!(!runtime.join("vhost-user-vram/control.sock").exists());
    let refusal = command(runtime, "list").output().unwrap().stderr;
    assert_contains(&String::from_utf8_lossy(&refusal), &format!("--control {}", path.display()));
}

#[test]
fn a_command_that_destroys_data_does_not_guess_between_two_daemons() {
    let runtime = tempfile::tempdir().unwrap();
    let runtime = runtime.path();
    let start = || {
        let launch = Launch::bare("--socket-path disk.sock --size 1M --device ram");
        launch.variable("XDG_RUNTIME_DIR", runtime.to_str().unwrap()).start()
    };
    let daemons = [start(), start()];
    let model = Model::filled(&mut Front::connect(&daemons[0].socket()), 1);
    for words in ["wipe", "wipe --disk disk", "remove disk", "hand-over --cancel", "stop"] {
        let refusal = complaint(&mut command(runtime, words));
        assert_contains(&refusal, "several daemons are running");
        assert_contains(&refusal, &format!("control-{}.sock", daemons[1].process.id()));
    }
    model.check_all(&mut Front::connect(&daemons[0].socket()));
    // A name that only one of them has leaves no doubt.
    let socket = daemons[0].path("only.sock");
    output_of(&mut command(
        runtime,
        &format!("add --socket-path {} --size 1M --device ram", socket.display()),
    ));
    output_of(&mut command(runtime, "remove only"));
}

#[test]
fn park_runs_its_command_when_there_is_no_daemon() {
    let runtime = tempfile::tempdir().unwrap();
    for words in ["park --", "park --control missing.sock --"] {
        let mut park = command(runtime.path(), words);
        assert_eq!(park.args(["sh", "-c", "exit 7"]).output().unwrap().status.code(), Some(7));
    }
}

#[test]
fn a_request_or_a_path_past_its_limit_is_refused_with_that_limit() {
    let daemon = Daemon::start("--size 1M --device ram");
    let line = format!(r#"{{"command": "wipe", "disk": "{}"}}"#, "x".repeat(70_000));
    assert_contains(&daemon.send(&line).next().unwrap().to_string(), "the limit is 64 KiB");
    let long = "x".repeat(108);
    for flags in
        [format!("--socket-path {long} --name a"), format!("--socket-path a --control {long}")]
    {
        assert_contains(&Launch::bare(&format!("--check {flags}")).fails(), "at most 107 bytes");
    }
}

#[test]
fn a_folder_that_others_may_write_gets_no_control_socket_and_stops_no_start() {
    let launch = Launch::bare("--socket-path disk.sock --size 1M --device ram");
    let folder = launch.runtime.path().join("vhost-user-vram");
    fs::create_dir(&folder)
        .and(fs::set_permissions(&folder, Permissions::from_mode(0o777)))
        .unwrap();
    let daemon = launch.start();
    assert_contains(&daemon.log(), "this daemon has no control socket");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root, to act as another user"]
fn the_control_group_may_look_and_park_and_nothing_else() {
    assert!(
        rustix::process::geteuid().is_root(),
        "this test acts as another user, so it needs root"
    );
    let launch = Launch::new(&format!("--size 8M --device sim:0 --control-group {NOBODY}"));
    fs::set_permissions(&launch.folder, Permissions::from_mode(0o777)).unwrap();
    let daemon = launch.with_own_binary().start();
    let member = |words: &str| {
        let mut command = Command::new(daemon.path("installed"));
        command.args(words.split_whitespace()).env("VHOST_USER_VRAM_CONTROL", "control.sock");
        command.current_dir(daemon.path("")).uid(NOBODY).gid(NOBODY);
        command
    };
    for allowed in ["status", "list", "park --disk disk", "unpark", "park -- true"] {
        output_of(&mut member(allowed));
    }
    for forbidden in [
        "park --to ram",
        "move --from sim:0 --to ram",
        "save image",
        "restart",
        "restart --binary /bin/true",
        "add --socket-path other.sock",
        "remove disk",
        "wipe",
        "limit --max-iops 1",
        "resize --size 16M",
        "reload",
    ] {
        assert_contains(&complaint(&mut member(forbidden)), "the control group may only look");
    }
    assert!(!daemon.path("image").exists() && daemon.held_on("sim:0") == 8 * MIB);
    assert_contains(&complaint(member("status").gid(NOBODY - 1)), "Permission denied");
}

#[test]
#[ignore = "needs root, to act as another user"]
fn the_client_opens_files_that_the_daemon_cannot_and_paths_still_work() {
    assert!(
        rustix::process::geteuid().is_root(),
        "this test acts as another user, so it needs root"
    );
    let daemon = Launch::new("--size 8M --device ram").confined().start();
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 1);
    let private = tempfile::tempdir().unwrap();
    fs::set_permissions(&private, Permissions::from_mode(0o700)).unwrap();
    let [image, config, binary] =
        ["image", "config", "binary"].map(|name| private.path().join(name));
    let by_path = serde_json::json!({"command": "save", "file": image}).to_string();
    assert_contains(&daemon.send(&by_path).last().unwrap().to_string(), "Permission denied");
    daemon.run(&format!("save {}", image.display()));
    daemon.run(&format!("add --socket-path copy.sock --device ram --load {}", image.display()));
    model.check_all(&mut Front::connect(&daemon.path("copy.sock")));
    let third = daemon.path("third.sock");
    fs::write(&config, format!("[[disk]]\nsocket-path = {third:?}\nsize = '1M'\ndevice = 'ram'"))
        .unwrap();
    assert_contains(
        &daemon.run(&format!("reload --config {}", config.display())),
        "Done: add 'third'",
    );
    output_of(Command::new("cp").arg(daemon::binary()).arg(&binary));
    daemon.run(&format!("restart --binary {}", binary.display()));
    // What root saves into the daemon's own folder, the daemon can load at its next start.
    fs::create_dir(daemon.path("state")).unwrap();
    std::os::unix::fs::chown(daemon.path("state"), Some(NOBODY), None).unwrap();
    daemon.run("save state/image --disk disk");
    // Nobody can borrow root's rights by planting a link, in that folder or in any other.
    for (link, user) in [("state/link", NOBODY), ("link", NOBODY - 1)] {
        std::os::unix::fs::symlink(&config, daemon.path(link)).unwrap();
        std::os::unix::fs::lchown(daemon.path(link), Some(user), None).unwrap();
        let _ = daemon.subcommand(&format!("save {link} --disk disk")).output().unwrap();
        assert!(fs::read(&config).unwrap().starts_with(b"[[disk]]"));
    }
    assert_eq!(
        [daemon.path("state/image"), image].map(|it| it.metadata().unwrap().uid()),
        [NOBODY, 0]
    );
}

#[test]
fn an_added_disk_takes_the_daemons_defaults_and_is_named_as_in_any_command() {
    let group = if rustix::process::geteuid().is_root() {
        NOBODY
    } else {
        rustix::process::getegid().as_raw()
    };
    let stated =
        format!("control = 'control.sock'\n[defaults]\nsocket-group = '{group}'\ndevice = 'sim:1'");
    for (launch, device) in [
        (Launch::bare("--config config").file("config", stated), "sim:1"),
        (Launch::new(&format!("--size 1M --device sim:0 --socket-group {group}")), "ram"),
    ] {
        let daemon = launch.start();
        daemon.replace_child();
        daemon.run("add --socket-path new.sock --disk fresh --size 1M");
        let socket = daemon.path("new.sock").metadata().unwrap();
        assert_eq!((socket.gid(), socket.mode() & 0o777), (group, 0o660));
        assert_contains(&daemon.run("list --disk fresh"), device);
        daemon.run("remove --disk fresh");
        assert_contains(&daemon.refuses("status --disk fresh"), "there is no disk 'fresh'");
    }
}

#[test]
fn the_log_tells_what_happens_to_a_disk() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    Front::connect(&daemon.socket()).write(0, &[1; 512]).unwrap();
    for words in
        ["save image", "move --from sim:0 --to ram", "resize --size 16M", "restart", "wipe"]
    {
        daemon.run(words);
    }
    daemon.run("add --socket-path copy.sock --device ram --load image");
    let us = format!("process {}", std::process::id());
    for line in [
        &format!("disk: {us} has connected"),
        &format!("disk: {us} has left"),
        "disk: saved to /",
        "disk: moved 8 MiB, and now has 8 MiB on ram",
        "disk: grown from 8 MiB to 16 MiB",
        "has taken over, as process",
        "disk: wiped",
        "copy: loaded from /",
    ] {
        assert_contains(&daemon.log(), line);
    }
}

#[test]
#[ignore = "slow"]
fn each_kind_of_error_has_its_code() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[1; 512]).unwrap();
    for (request, code) in [
        (r#"{"command": "dance"}"#, "bad-request"),
        (r#"{"command": "park", "to": "sim:1"}"#, "invalid"),
        (r#"{"command": "wipe", "disk": "other"}"#, "no-such-disk"),
        (r#"{"command": "reload"}"#, "no-config-file"),
        (r#"{"command": "wipe"}"#, "data-needed"),
        (r#"{"command": "remove", "disk": "disk"}"#, "data-needed"),
        (r#"{"command": "stop"}"#, "data-needed"),
        (r#"{"command": "resize", "size": "1T"}"#, "failed"),
    ] {
        let reply = daemon.send(request).last().unwrap();
        assert!(reply["code"] == code && reply["error"].is_string(), "{request}: {reply}");
    }
}
