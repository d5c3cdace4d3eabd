//! Agent runs, their budgets and connections, and the code interpreter.

mod broker;
mod budgets;
mod interpreter;
mod mcp;
mod runs;
mod schedules;
