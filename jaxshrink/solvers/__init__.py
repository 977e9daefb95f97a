"""The solvers. They know arrays and objectives, and never names, frames or printing. Start at `routes.solve`."""
