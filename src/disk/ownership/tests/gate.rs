//! Every action in every state.

use super::*;

#[test]
fn each_action_is_refused_exactly_where_it_would_lose_data() {
    use Event::*;
    let a = booted(10, file(1, 5));
    let now = rings(&[0, 7]);
    let stop = Stops { at: now, is_migrating: false };
    let save = Stops { at: now, is_migrating: true };
    let transfer = Transfer { id: 1, patience: Duration::ZERO, is_private: false };
    let wrote = |more: &[Event<'_>]| after(&[&[Joins(&a), Writes(a.guest())], more].concat());
    let sealed =
        |more: &[Event<'_>]| after(&[&[Receives(transfer), Sealed(Some(now))], more].concat());
    let given_up = ClaimsGivenUp { is_connected: false };
    let reserved_image = ImageGuest { is_reserved: true, ..image_of(now) };
    let idle = quiet(Shared);
    let alive = Circumstances { is_running: true, ..idle };
    let connected = Circumstances { is_connected: true, ..alive };
    let sending = Circumstances { has_sender: true, ..idle };
    let receiving = Circumstances { has_receiver: true, ..idle };
    let read_only = Circumstances { is_read_only: true, ..idle };
    // The letters are the actions that are refused: Wipe, Remove, remove by Owner, receiVe, Stop and
    // Boot. The second set is for a disk with --save-on-exit.
    #[rustfmt::skip]
    let table = [
        ("blank", after(&[]), idle, "", ""),
        ("only read", after(&[Joins(&a), stop, Leaves]), idle, "", ""),
        ("half wiped", wrote(&[WipeBegins]), idle, "", ""),
        ("an image", after(&[Loaded(Some(image_of(now)))]), idle, "V", "V"),
        ("a read-only image", after(&[Loaded(None)]), read_only, "V", "WV"),
        ("a saved guest's image", after(&[Loaded(Some(reserved_image))]), idle, "WRVSB", "WVB"),
        ("connected", wrote(&[]), connected, "WROVS", "WROV"),
        ("paused", wrote(&[stop]), connected, "WROVS", "WROV"),
        ("disconnected", wrote(&[stop]), alive, "WRVSB", "WRVB"),
        ("disconnected, and given up", wrote(&[stop, given_up]), alive, "V", "V"),
        ("disconnected, and ended", wrote(&[stop]), idle, "V", "V"),
        ("left", wrote(&[stop, Leaves]), idle, "V", "V"),
        ("saved", wrote(&[save, Leaves]), idle, "WRVSB", "WVB"),
        ("saved, and back", wrote(&[save, Leaves, Joins(&a), stop, Leaves]), idle, "V", "V"),
        ("saved, and given up", wrote(&[save, Leaves, given_up]), idle, "V", "V"),
        ("saved between two drivers", wrote(&[Stops { at: rings(&[0]), is_migrating: true }, Leaves]), idle, "WRVS", "WV"),
        ("handed over", wrote(&[Announced(Reservation::Once), stop, Leaves]), idle, "WRVSB", "WVB"),
        ("a hook's new disk", after(&[Announced(Reservation::Always)]), idle, "", ""),
        ("kept by a hook", wrote(&[Announced(Reservation::Always), save, Leaves]), idle, "WRVS", "WV"),
        ("mirrored before any guest", after(&[SendingBegins]), sending, "WROVS", "WROV"),
        ("being mirrored", wrote(&[SendingBegins, save, Leaves]), sending, "WROVSB", "WROVB"),
        ("unconfirmed", wrote(&[SendingBegins, stop, Leaves]), idle, "WROVSB", "WROVB"),
        ("delivered", wrote(&[SendingBegins, save, Leaves, Delivered]), idle, "", ""),
        ("delivered, and used again", wrote(&[SendingBegins, Leaves, Delivered, Joins(&a), Leaves]), idle, "V", "V"),
        ("being received", after(&[Receives(transfer)]), receiving, "WROVS", "WROVS"),
        ("received in part", after(&[Receives(transfer)]), idle, "", ""),
        ("sealed, and still at the source", sealed(&[]), idle, "", ""),
        ("received", sealed(&[ReceivingEnds { is_reserved: false }]), idle, "WRVS", "WV"),
        ("received for a saved guest", sealed(&[ReceivingEnds { is_reserved: true }]), idle, "WRVSB", "WVB"),
    ];
    let actions = [
        ('W', Action::Wipe),
        ('R', Action::Remove),
        ('O', Action::RemoveByOwner),
        ('V', Action::Receive),
        ('S', Action::Stop),
        ('B', Action::Boot(booted(20, file(2, 5)).process)),
    ];
    for (what, state, circumstances, unsaved, saved) in table {
        let refused = [false, true].map(|is_saved_on_exit| {
            let now = Circumstances { is_saved_on_exit, ..circumstances };
            let refused = actions.iter().filter(|(_, action)| state.may(*action, now).is_err());
            refused.map(|(letter, _)| letter).collect::<String>()
        });
        assert_eq!(refused, [unsaved, saved], "{what}");
    }
    assert_eq!(wrote(&[stop]).may(Action::Boot(a.process), alive), Ok(()));
}
