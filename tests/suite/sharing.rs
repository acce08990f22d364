//! The disks give way to other programs, and keep to a limit.

mod places;

use std::fs;

use serde_json::Value;

use crate::support::front::{DISCARD, range};
use crate::support::vm::Vm;
use crate::support::*;
use crate::unseen::await_reads;

/// The simulated card's memory, in MiB.
const CARD: u64 = 4096;
/// Its headroom by default.
const HEADROOM: u64 = 512;
/// Longer than the daemon takes to bring data back, in these tests.
const A_WHILE: u64 = 1800;

/// A daemon on a card that has a gauge, of which other programs use `others` MiB.
fn launch(flags: &str, others: u64) -> Launch {
    Launch::new(flags).hooks("quick-sharing").file("sim:0", format!("others={}", others * MIB))
}

pub fn card(daemon: &Daemon) -> Value {
    daemon.status()["cards"][0].clone()
}

/// Starts it, and waits for its first look at the card.
fn watching(launch: Launch) -> Daemon {
    let daemon = launch.start();
    eventually("the card is watched", || card(&daemon)["keep-free"].is_u64());
    daemon
}

fn others_use(daemon: &Daemon, mib: u64) {
    daemon.fault("sim:0", &format!("others={}", mib * MIB));
}

/// The MiB that each disk has on `device`.
fn mib_on(daemon: &Daemon, device: &str) -> Vec<u64> {
    let of_disk = |disk: &Value| {
        let parts = disk["homes"].as_array().unwrap().iter();
        let here = parts.filter(|it| it["device"].as_str().unwrap().starts_with(device));
        here.map(|it| it["bytes"].as_u64().unwrap()).sum::<u64>() / MIB
    };
    daemon.status()["disks"].as_array().unwrap().iter().map(of_disk).collect()
}

fn on_card(daemon: &Daemon) -> u64 {
    mib_on(daemon, "sim:0").iter().sum()
}

#[track_caller]
fn await_on_card(daemon: &Daemon, mib: u64) {
    eventually(&format!("{mib} MiB is on the card"), || on_card(daemon) == mib);
}

#[track_caller]
fn await_log(daemon: &Daemon, text: &str) {
    eventually(&format!("the log says '{text}'"), || daemon.log().contains(text));
}

#[test]
fn by_default_a_disk_gives_way_down_to_nothing_and_returns() {
    let address = crate::cards::free_address();
    let daemon = watching(launch(&format!("--size 32M --device sim:0 --metrics {address}"), 100));
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::filled(&mut front, 1);
    others_use(&daemon, CARD - HEADROOM - 20);
    during(|| await_on_card(&daemon, 20), || model.round(&mut front));
    let why = "sim:0: 20 MiB is on the card, and 12 MiB is parked, to keep 512 MiB free for other";
    await_log(&daemon, why);
    eventually("status says why", || daemon.run("status -v").contains(why));
    let sample = "vram_card_parked_bytes{card=\"sim:0\",reason=\"keep-free\"} 12582912\n";
    eventually("the metrics say why", || crate::cards::metrics(&address).contains(sample));

    others_use(&daemon, CARD - 32);
    let is_closed = || !daemon.status()["devices"].to_string().contains("sim:0");
    during(|| eventually("the card is closed", is_closed), || model.round(&mut front));
    await_log(&daemon, "the daemon has left the card, and 32 MiB is parked");
    others_use(&daemon, 100);
    during(|| await_on_card(&daemon, 32), || model.round(&mut front));
    await_log(&daemon, "all data is on the card");
    model.check_all(&mut front);
}

#[test]
fn disks_that_fill_the_card_stay_until_another_program_grows() {
    let daemon = watching(launch("--size 16M --device sim:0", 100));
    others_use(&daemon, CARD - HEADROOM - 32);
    daemon.run("add --socket-path large.sock --size 64M --device sim:0");
    assert_stays("all is on the card", A_WHILE, || on_card(&daemon) == 80);
    others_use(&daemon, CARD - HEADROOM + 100);
    await_on_card(&daemon, 0);
}

#[test]
fn keep_free_0_turns_it_off_and_a_new_process_remembers_what_was_usual() {
    let daemon = watching(launch("--size 16M --device sim:0", 0));
    others_use(&daemon, CARD - HEADROOM - 8);
    await_on_card(&daemon, 8);
    daemon.replace_child();
    assert_stays("the data stays off", A_WHILE, || on_card(&daemon) == 8);
    daemon.run("limit --keep-free 0");
    assert_eq!(on_card(&daemon), 16);
    others_use(&daemon, CARD - 16);
    daemon.replace_child();
    assert_stays("the data stays on", 500, || on_card(&daemon) == 16);
}

#[test]
fn a_thin_disk_that_has_left_grows_off_the_card_and_follows_its_data_back() {
    for kind in ["--thin", "--compress"] {
        let daemon = watching(launch(&format!("--size 16M --device sim:0 {kind}"), 0));
        others_use(&daemon, CARD);
        eventually("the card is left", || card(&daemon)["has-left"] == true);
        let mut front = Front::connect(&daemon.socket());
        let data = random_bytes(1, 16 * MIB);
        front.write(0, &data[..8 << 20]).unwrap();
        assert_eq!(on_card(&daemon), 0);
        others_use(&daemon, 0);
        eventually("all is back", || card(&daemon)["reason"].is_null());
        front.write(8 * MIB, &data[8 << 20..]).unwrap();
        assert_eq!(daemon.disk()["parked-bytes"], 0);
        front.assert_holds(0, &data);
    }
}

#[test]
fn the_limit_holds_for_all_disks_together_from_their_start_and_changes_live() {
    let daemon = Daemon::start("--size 24M --device sim:0 --vram-limit 16M");
    assert_eq!(on_card(&daemon), 16);
    daemon.run("limit --vram-limit 32M");
    daemon.run("add --socket-path thin.sock --size 16M --device sim:0 --thin");
    let mut fronts = ["disk.sock", "thin.sock"].map(|it| Front::connect(&daemon.path(it)));
    let models = fronts.each_mut().map(|front| Model::filled(front, 1));
    assert!(on_card(&daemon) <= 32);
    assert_contains(
        &daemon.run("limit --vram-limit 8M"),
        "32 MiB is parked, since --vram-limit is 8 MiB",
    );
    assert_eq!(on_card(&daemon), 8);
    assert_contains(&daemon.refuses("move --from ram --to sim:0"), "--vram-limit is 8 MiB");
    assert_contains(&daemon.refuses("limit --vram-limit 2"), "sizes take units");
    daemon.replace_child();
    daemon.run("resize --disk disk --size 32M");
    assert_eq!(on_card(&daemon), 8);
    daemon.run("limit --vram-limit 0");
    assert_eq!(on_card(&daemon), 48);
    models.iter().zip(&mut fronts).for_each(|(model, front)| model.check_all(front));
}

#[test]
fn reload_changes_the_settings_except_for_those_of_flags() {
    let disk = "control = 'control.sock'\n[[disk]]\nsocket-path = 'disk.sock'\nsize = '16M'\ndevice = 'sim:0'";
    let launch = Launch::bare("--config config --keep-free 64M").file("sim:0", "others=0");
    let daemon = watching(launch.file("config", format!("vram-limit = '12M'\n{disk}")));
    assert_eq!(on_card(&daemon), 12);
    let changed = format!("vram-limit = '4M'\nkeep-free = 0\nyield-to-compute = true\n{disk}");
    fs::write(daemon.path("config"), changed).unwrap();
    assert_contains(&daemon.run("reload"), "Done: set keep-free, vram-limit and yield-to-compute");
    await_on_card(&daemon, 4);
    let rules = "shared with keep-free 64 MiB, vram-limit 4 MiB, yield-to-compute";
    assert_contains(&daemon.run("status -v"), rules);
    fs::write(daemon.path("config"), disk).unwrap();
    daemon.run("reload");
    await_on_card(&daemon, 16);
}

#[test]
fn a_missing_parking_folder_is_named_at_the_start_and_refused_by_a_reload() {
    let config = |folder| {
        let disk = "[[disk]]\nsocket-path = 'disk.sock'\nsize = '4M'\ndevice = 'sim:0'";
        format!("control = 'control.sock'\npark-to = 'file:{folder}'\n{disk}")
    };
    let daemon = Launch::bare("--config config").file("config", config("late")).start();
    assert_contains(&daemon.log(), "no data can leave a card");
    for folder in ["late", "other"] {
        fs::create_dir(daemon.path(folder)).unwrap();
    }
    fs::write(daemon.path("config"), config("other")).unwrap();
    daemon.run("reload");
    fs::write(daemon.path("config"), config("mistyped")).unwrap();
    daemon.refuses("reload");
    eventually("the log names the folder", || daemon.log().contains("/mistyped: No such file"));
    daemon.run("park");
    assert_contains(&daemon.run("status -v"), "/other");
}

/// Reads pages all over `mib`, a few times for each piece.
fn use_range(front: &mut Front, mib: std::ops::Range<u64>) {
    for offset in (mib.start * MIB..mib.end * MIB).step_by(64 << 10) {
        front.read(offset, 4096).unwrap();
    }
}

#[test]
#[ignore = "slow"]
fn the_coldest_data_leaves_first_across_disks_and_changes_places_when_it_is_hot() {
    let daemon = Daemon::start("--size 16M --device sim:0");
    daemon.run("add --socket-path e.sock --size 16M --device sim:0 --thin");
    daemon.run("add --socket-path f.sock --size 16M --device sim:0 --compress");
    let mut fronts = ["disk.sock", "e.sock", "f.sock"].map(|it| Front::connect(&daemon.path(it)));
    let data = random_bytes(1, 12 * MIB);
    fronts.iter_mut().for_each(|front| front.write(0, &data).unwrap());
    (0..8).for_each(|_| use_range(&mut fronts[2], 0..12));
    daemon.run("limit --vram-limit 16M");
    assert!(mib_on(&daemon, "sim:0")[2] >= 12, "{:?}", mib_on(&daemon, "sim:0"));
    for hot in [0, 1, 2] {
        eventually("the hot data is served from the card", || {
            let by_cpu = daemon.traffic("cpu-bytes");
            use_range(&mut fronts[hot], 0..12);
            assert!(on_card(&daemon) <= 16 + 4, "an exchange has taken its room first");
            daemon.traffic("cpu-bytes") == by_cpu && mib_on(&daemon, "sim:0")[hot] >= 12
        });
    }
    fronts.iter_mut().for_each(|front| front.assert_holds(0, &data));
}

#[test]
fn the_hottest_data_returns_first() {
    let daemon = Daemon::start("--size 32M --device sim:0 --park-to ram --vram-limit 1M");
    let mut front = Front::connect(&daemon.socket());
    use_range(&mut front, 20..28);
    daemon.run("limit --vram-limit 8M");
    let by_cpu = daemon.traffic("cpu-bytes");
    use_range(&mut front, 20..28);
    assert_eq!(daemon.traffic("cpu-bytes"), by_cpu);
}

#[test]
fn only_with_the_flag_does_a_compute_program_have_the_card_to_itself() {
    let daemon = watching(launch("--size 16M --device sim:0", 0));
    daemon.fault("sim:0", "others=0 compute-program");
    assert_stays("the disk stays", 500, || on_card(&daemon) == 16);
    assert_contains(&daemon.run("limit --yield-to-compute"), "since a compute program is running");
    assert_stays("the disk stays off", A_WHILE, || on_card(&daemon) == 0);
    others_use(&daemon, 0);
    await_on_card(&daemon, 16);
    daemon.fault("sim:0", "others=0 compute-program");
    await_on_card(&daemon, 0);
}

#[test]
fn a_park_request_keeps_data_off_and_unpark_leaves_a_program_its_headroom() {
    let daemon = watching(launch("--size 64M --device sim:0", 0));
    daemon.run("park");
    assert_stays("the disk stays off", A_WHILE, || on_card(&daemon) == 0);
    // The margin is a quarter of the headroom.
    others_use(&daemon, CARD - HEADROOM - HEADROOM / 4 - 16);
    assert_contains(&daemon.run("unpark"), "48 MiB is parked, to keep 512 MiB free");
    others_use(&daemon, 0);
    await_on_card(&daemon, 64);
}

#[test]
fn move_takes_along_what_has_given_way() {
    let daemon = watching(launch("--size 16M --device sim:0", 0));
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    others_use(&daemon, CARD);
    await_on_card(&daemon, 0);
    daemon.run("move --from sim:0 --to sim:1");
    assert_eq!(daemon.held_on("sim:1"), 16 * MIB);
    model.check_all(&mut front);
}

#[test]
fn two_daemons_on_one_card_come_to_rest() {
    let daemons = [0, 1].map(|_| watching(launch("--size 64M --device sim:0 --keep-free 64M", 64)));
    let program = CARD - 64 - 100;
    let mut last = ([0, 0], std::time::Instant::now());
    eventually("nothing has moved for a while", || {
        let held = daemons.each_ref().map(on_card);
        others_use(&daemons[0], program + held[1]);
        others_use(&daemons[1], program + held[0]);
        if held != last.0 {
            last = (held, std::time::Instant::now());
        }
        last.1.elapsed().as_millis() > A_WHILE.into()
    });
    let held: u64 = last.0.iter().sum();
    assert!((100 - 32 - 4..=100).contains(&held), "{:?}", last.0);
}

#[test]
#[ignore = "needs OpenCL"]
fn pieces_that_share_an_allocation_leave_together_and_those_that_fit_return() {
    let daemon = Daemon::start("--size 32M --device opencl:0");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.run("limit --vram-limit 24M");
    assert_eq!(daemon.held_on("opencl:0"), 24 * MIB);
    let devices = daemon.status()["devices"].take();
    let ram = devices.as_array().unwrap().iter().find(|it| it["device"] == "ram").unwrap();
    assert!(ram["cpu-bytes"].as_u64() >= Some(24 * MIB), "only a part has left: {ram}");
    model.check_all(&mut front);
}

/// Has `program` take the whole card and end, `rounds` times, while the serving process is killed
/// at any moment. `program` runs until the function that it is given says that the card is left.
pub fn takes_and_frees_under_kills(
    daemon: &Daemon,
    rounds: u32,
    program: impl Fn(&dyn Fn() -> bool),
) {
    let mut rng = fastrand::Rng::with_seed(24);
    let mut kill_soon = || {
        pause(rng.u64(..400));
        daemon.replace_child();
    };
    for _ in 0..rounds {
        std::thread::scope(|scope| {
            scope.spawn(&mut kill_soon);
            program(&|| card(daemon)["has-left"] == true);
        });
        eventually("data returns", || card(daemon)["has-left"] == false);
        daemon.replace_child();
        eventually("all data is back", || {
            let card = card(daemon);
            !card.is_null() && card["reason"].is_null()
        });
    }
}

/// Grows as a real program would: only into memory that is free.
fn stand_in_program(daemon: &Daemon, has_left: &dyn Fn() -> bool) {
    let mut used = 0;
    eventually("the program has the whole card", || {
        used = (used + 256).min(CARD - on_card(daemon));
        others_use(daemon, used);
        used == CARD && has_left()
    });
    others_use(daemon, 0);
}

#[test]
#[ignore = "slow"]
fn no_byte_is_lost_while_a_program_takes_and_frees_the_card_under_kills() {
    for kind in ["", "--thin", "--compress"] {
        let daemon = watching(launch(&format!("--size 32M --device sim:0 {kind}"), 0));
        let mut front = Front::with_queues(&daemon.socket(), 2);
        let mut model = Model::filled(&mut front, 1);
        let program = |has_left: &dyn Fn() -> bool| stand_in_program(&daemon, has_left);
        during(|| takes_and_frees_under_kills(&daemon, 3, program), || model.round(&mut front));
        model.check_all(&mut front);
        assert_eq!(front.reconnects, 0);
    }
}

/// `daemon` has a disk of 256 MiB.
pub fn guest_swaps_while_the_card_comes_and_goes(
    daemon: &Daemon,
    rounds: u32,
    program: impl Fn(&dyn Fn() -> bool),
) {
    let mut vm = Vm::on(&daemon.socket());
    vm.shell.begin_swapping(170);
    takes_and_frees_under_kills(daemon, rounds, |has_left| {
        await_reads(daemon);
        program(has_left);
    });
    await_reads(daemon);
    vm.shell.end();
}

#[test]
#[ignore = "needs the guest images"]
fn a_guest_swaps_while_a_program_takes_and_frees_the_card_under_kills() {
    let daemon = watching(launch("--size 256M --device sim:0 --swap", 0));
    guest_swaps_while_the_card_comes_and_goes(&daemon, 6, |it| stand_in_program(&daemon, it));
}

#[test]
#[ignore = "slow"]
fn bench_has_rows_for_sharing() {
    let flags =
        "bench --sharing --device sim:0 --size 64M --milliseconds 50 --guest-memory 8M --json";
    let report: Value =
        serde_json::from_str(&output_of(&mut Launch::bare(flags).command())).unwrap();
    let figures = report["sharing"].as_array().unwrap();
    let rows: Vec<_> = figures.iter().map(|it| it["row"].as_str().unwrap()).collect();
    assert_eq!(rows, ["watching", "watching", "moving", "moving", "hot-set"]);
    assert!(figures.iter().all(|it| it["value"].as_f64() >= Some(0.0)), "{report}");
    assert_contains(&report["left-out"].to_string(), "withheld: it needs a --device that CUDA");
}

#[test]
fn what_is_blank_takes_no_ram_while_parked_until_it_is_used() {
    let daemon = Daemon::start("--size 32M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let mut contents = vec![0; 32 << 20];
    front.write(0, &random_bytes(1, 12 * MIB)).unwrap();
    front.zero(DISCARD, &range(0, 12 * MIB - 512, 0)).unwrap();
    contents[(12 << 20) - 512..12 << 20]
        .copy_from_slice(&random_bytes(1, 12 * MIB)[(12 << 20) - 512..]);
    daemon.run("park");
    assert_eq!([mib_on(&daemon, "ram"), mib_on(&daemon, "file:")], [[4], [28]]);
    contents[20 << 20..][..4096].fill(7);
    eventually("a piece that is in use moves to RAM", || {
        front.write(20 * MIB, &[7; 4096]).unwrap();
        mib_on(&daemon, "ram") == [8]
    });
    daemon.run("unpark");
    front.assert_holds(0, &contents);
}

#[test]
fn data_that_has_given_way_outlasts_a_stop_and_returns_after_the_next_start() {
    let mut daemon = watching(crate::stowing::as_a_service(launch("--size 16M --device sim:0", 0)));
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    others_use(&daemon, CARD - HEADROOM - 8);
    await_on_card(&daemon, 8);
    daemon = crate::stowing::stop_by_signal(daemon).start();
    others_use(&daemon, 0);
    await_on_card(&daemon, 16);
    model.check_all(&mut front);
}
