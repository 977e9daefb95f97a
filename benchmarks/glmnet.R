# The other side of race.py: reads raw doubles from the working folder, prints the seconds and writes the fits.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
doubles <- function(name) readBin(name, "double", n = file.size(name) / 8)

y <- doubles("y")
X <- matrix(doubles("X"), nrow = length(y), byrow = TRUE)
validate <- function(columns) {
  cv.glmnet(columns, y, family = arguments[1], alpha = as.numeric(arguments[2]),
            lambda = doubles("lams") / length(y), foldid = doubles("folds") + 1)
}

invisible(validate(X[, 1:3])) # so that loading code is not timed
cat(system.time(result <- validate(X))[["elapsed"]])
writeBin(as.vector(as.matrix(coef(result$glmnet.fit))), "params")
