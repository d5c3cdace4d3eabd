//! A run's budget. The worst case of each thing is charged before it is done, and corrected once its cost is known.
//! So whatever cuts a run short leaves a charge that is never too low, and no hold to release.

use mayfly_types::{Cost, Micros, Model};
use serde::{Deserialize, Serialize};

/// A reply with fewer tokens than this is of no use.
const MIN_OUTPUT_TOKENS: u64 = 16;
const MILLION: u128 = 1_000_000;

/// What money is spent on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Expense {
    Model,
    Compute,
    Tools,
}

/// All amounts are in micros. This is stored in the run's record as it is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub max: u64,
    surcharge_percent: u64,
    /// Indexed by [`Expense`].
    spent: [u64; 3],
}

/// A call to the model whose worst case has been charged.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PrepaidCall {
    pub max_output_tokens: u64,
    pub charged: u64,
}

/// The price of a call in micros, rounded up.
pub fn price(model: &Model, input_tokens: u64, output_tokens: u64) -> u64 {
    let input = u128::from(input_tokens) * u128::from(model.input_micros_per_mtok.0);
    let output = u128::from(output_tokens) * u128::from(model.output_micros_per_mtok.0);
    u64::try_from((input + output).div_ceil(MILLION)).unwrap_or(u64::MAX)
}

impl Budget {
    pub fn new(max: Micros, surcharge_percent: u64) -> Self {
        Self { max: max.0, surcharge_percent, spent: [0; 3] }
    }

    fn spent_before_surcharge(&self) -> u64 {
        self.spent.iter().sum()
    }

    /// What can still be spent, leaving room for the surcharge on it.
    pub fn left(&self) -> u64 {
        self.max * 100 / (100 + self.surcharge_percent) - self.spent_before_surcharge()
    }

    /// Charges all of `amount` or nothing, and tells which.
    pub fn charge(&mut self, expense: Expense, amount: u64) -> bool {
        let fits = amount <= self.left();
        if fits {
            self.spent[expense as usize] += amount;
        }
        fits
    }

    /// Replaces a charge by the true cost. Whatever would exceed the budget is the operator's loss.
    pub fn correct(&mut self, expense: Expense, charged: u64, cost: u64) {
        let index = expense as usize;
        self.spent[index] = self.spent[index].saturating_sub(charged);
        self.spent[index] += cost.min(self.left());
    }

    /// Sets the sandbox's whole cost so far, and tells whether all of it fitted.
    pub fn set_compute(&mut self, cost: u64) -> bool {
        self.correct(Expense::Compute, u64::MAX, cost);
        self.spent[Expense::Compute as usize] == cost
    }

    /// Charges a call with the longest reply that fits, up to `wanted_tokens`. Up to `compute_reserve` is held back for
    /// the sandbox, which costs money while the model answers.
    pub fn charge_call(
        &mut self,
        model: &Model,
        input_tokens: u64,
        wanted_tokens: u64,
        compute_reserve: u64,
    ) -> Option<PrepaidCall> {
        let available = self.left() - compute_reserve.min(self.left() / 2);
        let for_input = u128::from(input_tokens) * u128::from(model.input_micros_per_mtok.0);
        let for_output = (u128::from(available) * MILLION).checked_sub(for_input)?;
        let affordable_tokens = for_output.checked_div(model.output_micros_per_mtok.0.into()).unwrap_or(u128::MAX);
        let max_output_tokens = affordable_tokens.min(wanted_tokens.into()) as u64;
        if max_output_tokens < MIN_OUTPUT_TOKENS.min(wanted_tokens) {
            return None;
        }
        let charged = price(model, input_tokens, max_output_tokens);
        if !self.charge(Expense::Model, charged) {
            return None;
        }
        Some(PrepaidCall { max_output_tokens, charged })
    }

    pub fn cost(&self) -> Cost {
        let [model_micros, compute_micros, tools_micros] = self.spent.map(Micros);
        let surcharge = (u128::from(self.spent_before_surcharge()) * u128::from(self.surcharge_percent)).div_ceil(100);
        Cost { model_micros, compute_micros, tools_micros, surcharge_micros: Micros(surcharge as u64) }
    }

    pub fn total(&self) -> Micros {
        Micros(self.spent_before_surcharge() + self.cost().surcharge_micros.0)
    }
}
