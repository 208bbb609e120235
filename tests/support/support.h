/* What every suite includes. */
#pragma once

#include "children.h"
#include "container.h"
#include "suite.h"
#include "usage.h"
