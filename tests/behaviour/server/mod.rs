//! One client cannot hurt the others. `tests/*.py` check the protocol, and the whole program under a cap on memory.

mod http;
mod worker;
