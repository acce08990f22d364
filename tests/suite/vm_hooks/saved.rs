//! A saved libvirt domain's disks stay for as long as it may come back, and no longer.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use super::{Host, NONE, OTHER_UUID, SCRATCH, SOCKET, UUID, run_and_save};

#[test]
fn where_libvirt_gives_no_reason_its_log_decides_and_in_doubt_the_disk_is_kept() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let start = "2026-01-01 10:00:00.000+0000: starting up libvirt version: 9.0.0\n";
    let stop = |reason| format!("2026-01-01 11:00:00.000+0000: shutting down, reason={reason}\n");
    for (log, is_kept) in [
        (String::new(), true),
        (format!("{start}{}{start}{}", stop("shutdown"), stop("saved")), true),
        (format!("{start}{}{start}", stop("shutdown")), true),
        (format!("{start}{}{start}{}qemu: bye\n", stop("saved"), stop("shutdown")), false),
    ] {
        let (guest, model) = run_and_save(&host, &domain);
        fs::write(host.daemon.path("logs/web.log"), &log).unwrap();
        host.release("-", &domain);
        assert_eq!((host.disks().len(), host.images() > 0), (0, is_kept), "{log}");
        if is_kept {
            host.libvirt("prepare", &domain).unwrap();
            model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
            host.release("destroyed", &domain);
        }
    }
    // No guest can need a disk that none has used.
    host.libvirt("prepare", &domain).unwrap();
    host.release("failed", &domain);
    assert_eq!((host.disks().len(), host.images()), (0, 0));
}

#[test]
fn a_restore_that_fails_loses_no_disk_that_had_to_stay_in_the_daemon() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let (guest, model) = run_and_save(&host, &domain);
    fs::remove_dir(host.daemon.path("images")).unwrap();
    host.release("saved", &domain);
    host.libvirt("prepare", &domain).unwrap();
    host.release("failed", &domain);
    host.libvirt("prepare", &domain).unwrap();
    model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
}

#[test]
fn a_saved_domain_gets_its_disk_back_though_the_rules_no_longer_allow_saving() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let (guest, model) = run_and_save(&host, &domain);
    host.release("saved", &domain);
    let rules = host.daemon.path("hooks.toml");
    fs::write(&rules, fs::read_to_string(&rules).unwrap().replace("true", "false")).unwrap();
    host.libvirt("prepare", &domain).unwrap();
    model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
}

#[test]
fn the_images_of_a_managed_save_go_once_the_domain_is_undefined() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let other = host.domain("db", OTHER_UUID, "", &[]);
    let [definition, save] = ["domains/web.xml", "saves/web.save"].map(|it| host.daemon.path(it));
    let images_after_another_stop = || {
        host.release("shutdown", &other);
        host.images()
    };
    run_and_save(&host, &domain);
    fs::write(&definition, &domain).unwrap();
    fs::write(&save, format!("LibvirtQemudSave\0\0{domain}")).unwrap();
    fs::write(host.daemon.path("saves/db.save"), format!("LibvirtQemudSave\0\0{other}")).unwrap();
    host.release("saved", &domain);
    assert_eq!(host.disks(), NONE);

    // Either of libvirt's files keeps them, and so does any doubt about those.
    fs::remove_file(&definition).unwrap();
    assert_eq!(images_after_another_stop(), 2);
    fs::write(&save, "of a later format").unwrap();
    assert_eq!(images_after_another_stop(), 2);
    fs::write(&definition, &domain).and(fs::remove_file(&save)).unwrap();
    assert_eq!(images_after_another_stop(), 2);
    fs::remove_file(&definition).unwrap();
    let [saves, unmounted] = ["saves", "unmounted"].map(|it| host.daemon.path(it));
    fs::rename(&saves, &unmounted).unwrap();
    assert_eq!(images_after_another_stop(), 2);

    fs::rename(&unmounted, &saves).unwrap();
    let operators = host.daemon.path("images/libvirt-mine.disk.managed.img");
    fs::write(&operators, "").unwrap();
    assert_eq!(images_after_another_stop(), 1);
    assert!(operators.exists());
}

#[test]
fn the_images_of_a_save_to_a_file_go_a_week_after_the_domain_was_undefined() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let definition = host.daemon.path("domains/web.xml");
    let files = || fs::read_dir(host.daemon.path("images")).unwrap().flatten();
    let images_after = |days: u64| {
        for file in files() {
            let then: SystemTime = file.metadata().unwrap().modified().unwrap();
            let file = File::open(file.path()).unwrap();
            file.set_modified(then - Duration::from_secs(days * 24 * 3600)).unwrap();
        }
        host.prune("libvirt")
    };
    run_and_save(&host, &domain);
    host.release("saved", &domain);
    assert_eq!(images_after(100), 2, "a transient domain is never undefined");
    fs::write(&definition, &domain).unwrap();
    assert_eq!([images_after(100), images_after(100)], [2, 2]);
    fs::remove_file(&definition).unwrap();
    assert_eq!([images_after(6), images_after(2)], [2, 0]);
    assert_eq!(files().count(), 0);
}
