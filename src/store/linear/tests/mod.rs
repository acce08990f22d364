//! Volumes under a stand-in for the parent, which looks at every state that a kill could leave.

mod format1;
mod growth;
mod parent;
