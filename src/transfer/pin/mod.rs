//! Guest memory that a device holds on to, and the guard that keeps it from going stale.
//!
//! # The danger
//!
//! A balloon punches holes in the guest's memory file. A device that has pinned those pages keeps
//! the old ones. When the guest uses the addresses again it gets new pages, and the device would
//! silently copy to and from pages that nobody sees.
//!
//! # Why the guard is exact
//!
//! Each pin has a *canary*: a second mapping of the same range, whose page table entries are filled
//! in before the pin is made.
//!
//! 1. Before a punch returns, Linux has cleared the entries for its pages in every mapping of the
//!    file, and flushed them from every TLB.
//! 2. Nothing fills a canary's entry in again. That would take a page fault in the canary, and it
//!    is either never touched, or set to raise `SIGBUS` in place of a fault.
//! 3. So an entry that is still there shows that its page was not punched since before the pin was
//!    made. The pin has that very page.
//! 4. A guest puts a page into a request only once any punch of it has returned, and does not give
//!    it to the balloon while the request runs. So it is enough to look at the entry once, at any
//!    time after the request was seen on the ring. A guest that breaks this rule garbles only its
//!    own request.
//!
//! Every other answer, from an entry that the host's swapping has cleared to a failed call, sends
//! the transfer through the staging buffer, which is always right.
//!
//! # Three ways to know that an entry is there
//!
//! - **The stamp.** The pinner checks whole canaries in the background, through
//!   `/proc/self/pagemap`, and notes the file's change time from before its check. Every punch
//!   moves that *stamp* before it returns. So a queue that reads the same stamp, after seeing its
//!   requests, knows that the pinner's answer still holds. That costs one system call a batch.
//! - **The tripwire.** The stamp also moves with holes elsewhere and with each first touch of a
//!   page, so in a lively guest it is seldom the same. The queue then reads one byte of each page
//!   through the canary. The read succeeds if the entry is there, and otherwise raises a flag (see
//!   `sys::sigbus::tripwire`). That costs a cache miss, whatever the guest does.
//! - **The page map.** Where `userfaultfd` is forbidden, as in most containers, there is no
//!   tripwire. Asking the page map about one page costs as much as staging it, so only long
//!   transfers ask, and short ones are staged until the pinner has caught up with the stamp.

mod canary;
mod guest_pin;
mod stamp;
mod table;

pub use canary::prepare_guard;
pub use guest_pin::GuestPin;
pub use stamp::Stamp;
pub use table::{WINDOW, Window, Windows};
