//! Cold pages, which zstd takes over.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::*;

/// Random letters, of which LZ4 makes little and zstd about half.
fn letters(seed: u64, len: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u8(b'a'..=b'p')).collect()
}

fn in_zstd(daemon: &Daemon) -> u64 {
    daemon.disk()["compression"]["zstd"]["stored-bytes"].as_u64().unwrap()
}

#[test]
fn unread_pages_are_recompressed_and_their_memory_returned_while_hot_ones_stay() {
    let (daemon, mut front) = start("--size 64M --device sim:0 --pin never --recompress-after 2");
    let data = [letters(1, 32 * MIB), with_noise(1, 64 * KIB, 1000)].concat();
    front.write(0, &data).unwrap();
    eventually("the cold pages are zstd's", || {
        front.assert_holds(32 * MIB, &data[32 * MIB as usize..]);
        in_zstd(&daemon) == 32 * MIB
    });
    assert_eq!(daemon.disk()["compression"]["lz4"]["stored-bytes"], 64 * KIB);
    await_memory(&daemon, 24 * MIB);
    assert_contains(&daemon.run("status --disk disk"), "zstd has 32");
    daemon.replace_child();
    assert!(in_zstd(&daemon) >= 32 * MIB);
    front.assert_holds(0, &data);
    front.write(512, &data[..512]).unwrap();
    front.assert_holds(0, &[&data[..512], &data[..512], &data[1024..8192]].concat());
    front.zero(DISCARD, &range(0, 64 * MIB, 0)).unwrap();
    eventually("zstd has nothing", || in_zstd(&daemon) == 0);
}

#[test]
fn writes_and_kills_that_race_it_lose_nothing() {
    let daemon =
        Launch::new("--compress --size 4M --device sim:0 --pin never").hooks("eager-zstd").start();
    let mut front = Front::connect(&daemon.socket());
    let (mut model, mut rng) = (letters(1, 4 * MIB), fastrand::Rng::with_seed(1));
    front.write(0, &model).unwrap();
    let most = AtomicU64::new(0);
    let kill = || {
        pause(150);
        most.fetch_max(in_zstd(&daemon), Relaxed);
        daemon.replace_child();
    };
    beside(kill, || {
        for round in 0..600 {
            let (at, page) = (rng.u64(..1024) * PAGE, letters(round, PAGE));
            front.assert_holds(at, &model[at as usize..][..PAGE as usize]);
            front.write(at, &page).unwrap();
            model[at as usize..][..PAGE as usize].copy_from_slice(&page);
            pause(2);
        }
    });
    assert!(most.into_inner() > 0);
    front.assert_holds(0, &model);
}

#[test]
fn a_disk_that_was_filled_in_random_order_is_recompressed_to_the_end() {
    let (_daemon, mut front) = start("--size 32M --memory-limit 8M --device ram");
    let data = letters(1, 32 * MIB);
    let page = |offset: u64| &data[offset as usize..][..PAGE as usize];
    let mut offsets: Vec<_> = (0..32 * MIB).step_by(PAGE as usize).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut offsets);
    let held = offsets.iter().take_while(|&&it| front.write(it, page(it)).is_ok()).count();
    assert!(held as u64 * PAGE > 12 * MIB, "{held} pages");
    offsets[..held].iter().for_each(|&it| front.assert_holds(it, page(it)));
}

#[test]
fn a_full_disk_recompresses_at_once_and_all_that_it_held_fits_again() {
    let flags = "--size 64M --memory-limit 16M --device ram";
    let data = letters(1, 64 * MIB);
    let (_daemon, mut front) = start(&format!("{flags} --recompress-after 0"));
    let without_zstd = fill_up(&mut front, &data);
    let (daemon, mut front) = start(flags);
    let held = fill_up(&mut front, &data);
    assert!(held > without_zstd * 3 / 2, "{held} against {without_zstd}");
    front.write(0, &data[..MIB as usize]).unwrap();
    daemon.run("save image.raw");

    let (_loaded, mut front) =
        start(&format!("{flags} --load {}", daemon.path("image.raw").display()));
    front.assert_holds(0, &data[..held as usize]);
}

#[test]
#[ignore = "slow"]
fn a_full_disk_is_recompressed_whatever_the_sizes_of_its_blocks_and_fits_again() {
    let flags = "--size 256M --memory-limit 64M --device ram";
    let (daemon, mut front) = start(flags);
    let page = |offset: u64| {
        let mut page = letters(offset, fastrand::Rng::with_seed(!offset).u64(512..=PAGE));
        page.resize(PAGE as usize, 0);
        page
    };
    let mut offsets: Vec<_> = (0..256 * MIB).step_by(PAGE as usize).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut offsets);
    let held = offsets.iter().take_while(|&&it| front.write(it, &page(it)).is_ok()).count();
    // LZ4 alone makes it hold about 105 MiB, and zstd about 200.
    assert!((185 * MIB..256 * MIB).contains(&(held as u64 * PAGE)), "{held} pages");
    daemon.run("save image.raw");

    let (_loaded, mut front) =
        start(&format!("{flags} --load {}", daemon.path("image.raw").display()));
    offsets[..held].iter().for_each(|&it| front.assert_holds(it, &page(it)));
}
