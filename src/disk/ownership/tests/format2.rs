//! Each state that format 2 could record becomes the state that its history leads to today.

use super::*;

#[test]
fn each_record_of_format_2_becomes_the_state_that_its_history_gives() {
    use Event::*;
    let a = booted(10, file(1, 5));
    let now = rings(&[0, 7]);
    let ring = json!({"file": {"device": 1, "inode": 1, "born": 5}, "offset": 4096});
    let process = json!({"pid": 10, "started": 100});
    let running = json!([{"process": process, "ring": ring}]);
    let stopped = json!([{"process": process, "ring": ring, "stopped-at": now}]);
    let old_transfer = json!({"id": 1, "patience": {"secs": 5, "nanos": 0}});
    let transfer = Transfer { id: 1, patience: Duration::from_secs(5), is_private: false };
    let wrote = |more: &[Event<'_>]| after(&[&[Joins(&a), Writes(a.guest())], more].concat());
    let stop = |is_migrating| Stops { at: now, is_migrating };
    let private_image = ImageGuest { is_private: true, ..image_of(now) };
    let came = at(&a, &[0, 7]);
    #[rustfmt::skip]
    let table = [
        (json!({"contents": "untouched", "guests": [], "from-format-1": null}), after(&[])),
        (json!({"contents": "wiping", "hand-over": "always"}), after(&[Announced(Reservation::Always), WipeBegins])),
        (json!({"contents": "used", "guests": running}), wrote(&[])),
        (json!({"contents": "used", "guests": stopped, "was-migrating": true, "is-owed": true}), wrote(&[SendingBegins, stop(true)])),
        (json!({"contents": "used", "guests": stopped, "has-left": true, "was-migrating": true}), wrote(&[stop(true), Leaves])),
        (json!({"contents": "used", "guests": stopped, "has-left": true, "hand-over": "once"}), wrote(&[Announced(Reservation::Once), stop(false), Leaves])),
        (json!({"contents": "used", "guests": stopped, "has-left": true, "was-migrating": true, "is-delivered": true}), wrote(&[SendingBegins, stop(true), Leaves, Delivered])),
        (json!({"contents": "untouched", "is-from-image": true, "awaited": now}), after(&[Loaded(Some(image_of(now)))])),
        (json!({"contents": "used", "is-from-image": true, "awaited": now}), after(&[Loaded(Some(private_image))])),
        (json!({"contents": "arriving", "transfer": old_transfer}), after(&[Receives(transfer)])),
        (json!({"contents": "used", "transfer": old_transfer, "awaited": now, "received": now, "is-received-for-good": true}), after(&[Receives(transfer), Sealed(Some(now)), ReceivingEnds { is_reserved: false }])),
        (json!({"contents": "used", "guests": running, "received": now, "is-received-for-good": true}), after(&[Receives(transfer), Sealed(Some(now)), Joins(&came)])),
    ];
    for (record, state) in table {
        let state = Ownership { last_name: None, ..state };
        assert_eq!(Ownership::from_format_2(record.clone()).unwrap(), state, "{record}");
    }
}
