//! A safe verbs API.
