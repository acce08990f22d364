//! What Linux's own GPU drivers tell of a card, and need from us, whichever API drives it.

mod awake;
mod card;
mod fdinfo;

pub use awake::KeepAwake;
pub use card::Card;
