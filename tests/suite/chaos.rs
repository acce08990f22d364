//! Everything at once, against a model.
