//! Tests of the rules about GPU memory, on made-up evidence.
