# The other side of contestants.py: reads raw doubles from the working folder, prints the seconds and writes the fits.
suppressMessages(library(glmnet))
settings <- type.convert(as.list(commandArgs(trailingOnly = TRUE)), as.is = TRUE)
names(settings) <- c("family", "alpha", "columns", "most_runs", "enough_seconds")
doubles <- function(name) readBin(name, "double", n = file.size(name) / 8)

y <- doubles("y")
lambda <- doubles("lams") / length(y)
folds <- if (file.exists("folds")) doubles("folds") + 1
X <- if (file.exists("rows")) {
  Matrix::sparseMatrix(doubles("rows") + 1, doubles("columns") + 1, x = doubles("X"),
                       dims = c(length(y), settings$columns))
} else {
  matrix(doubles("X"), nrow = length(y), byrow = TRUE)
}

fit <- function(X) {
  if (is.null(folds)) return(glmnet(X, y, family = settings$family, alpha = settings$alpha, lambda = lambda))
  cv.glmnet(X, y, family = settings$family, alpha = settings$alpha, lambda = lambda, foldid = folds)$glmnet.fit
}

invisible(fit(X[, 1:3])) # so that loading code is not timed
seconds <- c()
while (length(seconds) < settings$most_runs && sum(seconds) < settings$enough_seconds) {
  seconds <- c(seconds, system.time(result <- fit(X))[["elapsed"]])
}
cat(min(seconds))
writeBin(unlist(lapply(c(coef(result)), as.vector), use.names = FALSE), "params") # a matrix for each class
